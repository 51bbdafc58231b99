//! Parses a stage's `resources`. A number without a unit has the unit that Slurm would give it.
//!
//! The doc comments of the types go into the JSON Schema, so users read them in their editor.

use schemars::JsonSchema;
use serde::Deserialize;

/// What a stage needs from the machine that runs it. This never affects the result.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, JsonSchema)]
pub struct Resources {
    /// The number of CPU cores.
    #[schemars(range(min = 1))]
    pub cpus: Option<usize>,
    /// The number of GPUs.
    pub gpus: Option<usize>,
    /// The amount of memory, such as `8G`. A number without a unit means megabytes.
    pub memory: Option<Megabytes>,
    /// The time limit, such as `2h` or `1:30:00`. A number without a unit means minutes.
    pub time: Option<Minutes>,
}

/// An amount of memory, rounded up to whole megabytes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "NumberOrQuantity")]
pub struct Megabytes(pub u64);

/// A duration, rounded up to whole minutes.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "NumberOrQuantity")]
pub struct Minutes(pub u64);

/// A number, with or without a unit.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged)]
enum NumberOrQuantity {
    Number(f64),
    Quantity(String),
}

impl NumberOrQuantity {
    /// Returns the amount in the default unit, rounded up, or `None` if it is malformed or out of
    /// range. `parse_with_unit` converts text that has a unit to the default unit.
    fn round_up(self, parse_with_unit: impl Fn(&str) -> Option<f64>) -> Option<u64> {
        let amount = match self {
            Self::Number(number) => number,
            Self::Quantity(text) => text.parse().ok().or_else(|| parse_with_unit(&text))?,
        };
        (amount > 0.0 && amount < 1e9).then(|| amount.ceil() as u64)
    }
}

impl TryFrom<NumberOrQuantity> for Megabytes {
    type Error = &'static str;

    fn try_from(amount: NumberOrQuantity) -> Result<Self, Self::Error> {
        let megabytes = amount.round_up(parse_megabytes);
        megabytes.map(Self).ok_or("`memory` under `resources` must be a size, such as 8G or 512M")
    }
}

impl TryFrom<NumberOrQuantity> for Minutes {
    type Error = &'static str;

    fn try_from(amount: NumberOrQuantity) -> Result<Self, Self::Error> {
        let minutes = amount.round_up(parse_minutes);
        minutes
            .map(Self)
            .ok_or("`time` under `resources` must be a duration, such as 2h, 90m or 1:30:00")
    }
}

fn parse_megabytes(text: &str) -> Option<f64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok()?;
    Some(bytes as f64 / f64::from(1 << 20))
}

/// Parses a duration such as `2h`, or one in Slurm's form `[DAYS-]HOURS:MINUTES:SECONDS`.
fn parse_minutes(text: &str) -> Option<f64> {
    let fields: Vec<&str> = text.split(':').collect();
    let with_units = match fields[..] {
        [hours, minutes, seconds] => format!("{}h {minutes}m {seconds}s", hours.replace('-', "d ")),
        _ => text.to_owned(),
    };
    Some(humantime::parse_duration(&with_units).ok()?.as_secs_f64() / 60.0)
}
