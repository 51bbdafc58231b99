//! An axis of a chart: round numbers to mark, and where a value falls.

use serde::Serialize;

pub struct Scale {
    is_logarithmic: bool,
    /// After the logarithm, if there is one.
    domain: [f64; 2],
    range: [f64; 2],
    marks: Vec<(f64, String)>,
}

#[derive(Serialize)]
pub struct Tick {
    pub at: f64,
    pub label: String,
}

fn extent(values: &[f64]) -> [f64; 2] {
    let finite = || values.iter().copied().filter(|value| value.abs() < 1e100);
    [finite().reduce(f64::min).unwrap_or(0.0), finite().reduce(f64::max).unwrap_or(1.0)]
}

impl Scale {
    /// From one round number to another.
    pub fn linear(values: &[f64], range: [f64; 2]) -> Self {
        let [low, high] = extent(values);
        let slack =
            if high - low > high.abs() * 1e-9 + 1e-30 { 0.0 } else { high.abs().max(1.0) / 10.0 };
        let (low, high) = (low - slack, high + slack);
        let are_whole =
            slack == 0.0 && values.iter().all(|value| value.fract() == 0.0) && high - low > 1.0;
        let least = ((high - low) / 6.0).max(if are_whole { 1.0 } else { 0.0 });
        let power = 10f64.powf(least.log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().find(|step| step * power >= least).unwrap_or(10.0) * power;
        let [first, last] =
            [(low / step + 1e-9).floor() as i64, (high / step - 1e-9).ceil() as i64];
        let decimals = (-step.log10() - 1e-9).ceil().max(0.0) as usize;
        let marks = (first..=last).map(|count| count as f64 * step);
        let spelt = |mark: f64| {
            if decimals > 4 && mark != 0.0 {
                format!("{mark:.1e}")
            } else {
                format!("{mark:.0$}", decimals.min(4))
            }
        };
        let domain = [first as f64 * step, last as f64 * step];
        Self {
            is_logarithmic: false,
            domain,
            range,
            marks: marks.map(|mark| (mark, spelt(mark))).collect(),
        }
    }

    /// Marked at the values themselves, and logarithmic if they are spread like learning rates.
    pub fn of_settings(values: &[f64], range: [f64; 2]) -> Self {
        let [low, high] = extent(values);
        let is_logarithmic = low > 0.0 && high / low >= 8.0;
        let [low, high] = [low, high].map(|end| if is_logarithmic { end.log10() } else { end });
        let slack = ((high - low) * 0.06).max(1e-30);
        let spelt = |mark: f64| {
            if mark != 0.0 && mark.abs() < 0.01 { format!("{mark:e}") } else { mark.to_string() }
        };
        let mut scale =
            Self { is_logarithmic, domain: [low - slack, high + slack], range, marks: vec![] };
        let mut sorted = values.to_vec();
        sorted.sort_by(f64::total_cmp);
        sorted.dedup_by(|next, kept| (scale.at(*next) - scale.at(*kept)).abs() < 30.0);
        scale.marks = sorted.into_iter().map(|mark| (mark, spelt(mark))).collect();
        scale
    }

    pub fn at(&self, value: f64) -> f64 {
        let ([low, high], [start, end]) = (self.domain, self.range);
        let value = if self.is_logarithmic { value.log10() } else { value };
        ((start + ((value - low) / (high - low)).clamp(0.0, 1.0) * (end - start)) * 10.0).round()
            / 10.0
    }

    pub fn ticks(&self) -> Vec<Tick> {
        self.marks
            .iter()
            .map(|(mark, label)| Tick { at: self.at(*mark), label: label.clone() })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: Scale) -> String {
        Vec::from_iter(scale.ticks().into_iter().map(|tick| tick.label)).join(" ")
    }

    #[test]
    fn marks_are_round_and_cover_the_values() {
        let linear = |values: &[f64]| labels(Scale::linear(values, [0.0, 300.0]));
        assert_eq!(linear(&[0.31, 0.58]), "0.30 0.35 0.40 0.45 0.50 0.55 0.60");
        assert_eq!(linear(&[1.0, 3.0]), "1 2 3");
        assert_eq!(linear(&[0.0, 0.0]), "-0.10 -0.05 0.00 0.05 0.10");
        assert_eq!(linear(&[f64::NAN]), "0.0 0.2 0.4 0.6 0.8 1.0");
        let rates = Scale::of_settings(&[1e-2, 1e-4, 1e-3], [0.0, 300.0]);
        assert_eq!(rates.at(1e-3), 150.0);
        assert_eq!(labels(rates), "1e-4 1e-3 0.01");
    }
}
