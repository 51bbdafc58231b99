//! A stage's `resources`. A bare number means what it means to Slurm.

use schemars::JsonSchema;
use serde::Deserialize;

/// What a stage needs of a machine. It never affects a result.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Resources {
    #[schemars(range(min = 1))]
    pub cpus: Option<usize>,
    pub gpus: Option<usize>,
    /// Such as `8G`. A number is megabytes.
    pub memory: Option<Megabytes>,
    /// Such as `2h` or `1:30:00`. A number is minutes.
    pub time: Option<Minutes>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Amount")]
pub struct Megabytes(pub u64);

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "Amount")]
pub struct Minutes(pub u64);

#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum Amount {
    Number(f64),
    WithUnit(String),
}

impl Amount {
    fn whole(self, parse: impl Fn(&str) -> Option<f64>) -> Option<u64> {
        let amount = match self {
            Self::Number(number) => Some(number),
            Self::WithUnit(text) => text.parse().ok().or_else(|| parse(&text)),
        };
        amount.filter(|&amount| amount > 0.0 && amount < 1e9).map(|amount| amount.ceil() as u64)
    }
}

impl TryFrom<Amount> for Megabytes {
    type Error = &'static str;

    fn try_from(amount: Amount) -> Result<Self, Self::Error> {
        let bytes = |text: &str| parse_size::Config::new().with_binary().parse_size(text).ok();
        let megabytes = amount.whole(|text| Some(bytes(text)? as f64 / f64::from(1 << 20)));
        megabytes.map(Self).ok_or("`memory` under `resources` must be a size, such as 8G or 512M")
    }
}

impl TryFrom<Amount> for Minutes {
    type Error = &'static str;

    fn try_from(amount: Amount) -> Result<Self, Self::Error> {
        let minutes = amount.whole(|text| {
            let spelt = match Vec::from_iter(text.split(':'))[..] {
                [hours, minutes, seconds] => {
                    format!("{}h {minutes}m {seconds}s", hours.replace('-', "d "))
                }
                _ => text.to_owned(),
            };
            Some(humantime::parse_duration(&spelt).ok()?.as_secs_f64() / 60.0)
        });
        minutes
            .map(Self)
            .ok_or("`time` under `resources` must be a duration, such as 2h, 90m or 1:30:00")
    }
}
