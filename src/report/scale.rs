//! The scale of a chart's axis, which maps values to pixels and chooses the ticks.

use serde::Serialize;

/// A linear axis has about this many intervals between ticks, or fewer.
const TARGET_INTERVALS: f64 = 6.0;
/// A tick that needs more decimals than this is written in scientific notation.
const MAX_DECIMALS: usize = 4;
/// Swept values get a logarithmic axis if the largest is at least this many times the smallest.
const MIN_LOG_RATIO: f64 = 8.0;
/// Ticks at swept values are at least this many pixels apart, so that their labels do not overlap.
const MIN_TICK_DISTANCE: f64 = 30.0;

/// A mapping from values to positions along one axis, with that axis's ticks.
pub struct AxisScale {
    is_logarithmic: bool,
    /// The values at the two ends of the axis, or their logarithms if it is logarithmic.
    domain: [f64; 2],
    /// The pixel positions of the two ends.
    range: [f64; 2],
    ticks: Vec<AxisTick>,
}

/// A labelled mark on an axis.
#[derive(Serialize)]
pub struct AxisTick {
    /// The position along the axis, in pixels.
    pub position: f64,
    pub label: String,
}

impl AxisScale {
    /// Returns a linear scale that covers `values`, and whose ends and ticks are round numbers.
    pub fn linear(values: &[f64], range: [f64; 2]) -> Self {
        let [min, max] = extent(values);
        // Values that are all the same are padded, so that the axis has a length.
        let padding =
            if max - min > max.abs() * 1e-9 + 1e-30 { 0.0 } else { max.abs().max(1.0) / 10.0 };
        let low = min - padding;
        let high = max + padding;
        let are_whole =
            padding == 0.0 && values.iter().all(|value| value.fract() == 0.0) && high - low > 1.0;
        let min_step = ((high - low) / TARGET_INTERVALS).max(if are_whole { 1.0 } else { 0.0 });
        let step = round_step(min_step);
        // The tolerance of 1e-9 keeps a rounding error from adding a tick or a decimal.
        let first = (low / step + 1e-9).floor() as i64;
        let last = (high / step - 1e-9).ceil() as i64;
        let decimals = (-step.log10() - 1e-9).ceil().max(0.0) as usize;

        let domain = [first as f64 * step, last as f64 * step];
        let mut scale = Self { is_logarithmic: false, domain, range, ticks: vec![] };
        for multiple in first..=last {
            let value = multiple as f64 * step;
            let label = if decimals > MAX_DECIMALS && value != 0.0 {
                let digits = (value.abs() / step + 0.5).log10().max(1.0) as usize;
                format!("{value:.digits$e}")
            } else {
                format!("{value:.precision$}", precision = decimals.min(MAX_DECIMALS))
            };
            scale.add_tick(value, label);
        }
        scale
    }

    /// Returns a scale for a swept parameter, with ticks at the values themselves. It is logarithmic
    /// if they span a wide range, as learning rates do.
    pub fn with_ticks_at_values(values: &[f64], range: [f64; 2]) -> Self {
        let [min, max] = extent(values);
        let is_logarithmic = min > 0.0 && max / min >= MIN_LOG_RATIO;
        let low = if is_logarithmic { min.log10() } else { min };
        let high = if is_logarithmic { max.log10() } else { max };
        let padding = ((high - low) * 0.06).max(1e-30);
        let domain = [low - padding, high + padding];
        let mut scale = Self { is_logarithmic, domain, range, ticks: vec![] };

        let mut tick_values = values.to_vec();
        tick_values.sort_by(f64::total_cmp);
        tick_values.dedup_by(|next, kept| {
            (scale.position(*next) - scale.position(*kept)).abs() < MIN_TICK_DISTANCE
        });
        for value in tick_values {
            let is_tiny = value != 0.0 && value.abs() < 0.01;
            scale.add_tick(value, if is_tiny { format!("{value:e}") } else { value.to_string() });
        }
        scale
    }

    /// Returns the position of `value`, clamped to the axis and rounded to a tenth of a pixel.
    pub fn position(&self, value: f64) -> f64 {
        let [low, high] = self.domain;
        let [start, end] = self.range;
        let value = if self.is_logarithmic { value.log10() } else { value };
        let fraction = ((value - low) / (high - low)).clamp(0.0, 1.0);
        ((start + fraction * (end - start)) * 10.0).round() / 10.0
    }

    pub fn into_ticks(self) -> Vec<AxisTick> {
        self.ticks
    }

    fn add_tick(&mut self, value: f64, label: String) {
        self.ticks.push(AxisTick { position: self.position(value), label });
    }
}

/// Returns the least and the greatest value, or 0 and 1 if there are none. NaN and values large
/// enough to overflow the arithmetic are ignored.
fn extent(values: &[f64]) -> [f64; 2] {
    let finite = || values.iter().copied().filter(|value| value.abs() < 1e100);
    [finite().reduce(f64::min).unwrap_or(0.0), finite().reduce(f64::max).unwrap_or(1.0)]
}

/// Returns the smallest step of at least `min_step` that is 1, 2 or 5 times a power of ten.
fn round_step(min_step: f64) -> f64 {
    let power = 10f64.powf(min_step.log10().floor());
    let factor = [1.0, 2.0, 5.0].into_iter().find(|factor| factor * power >= min_step);
    factor.unwrap_or(10.0) * power
}

#[cfg(test)]
mod tests {
    use super::*;

    fn labels(scale: AxisScale) -> String {
        let labels: Vec<String> = scale.into_ticks().into_iter().map(|tick| tick.label).collect();
        labels.join(" ")
    }

    #[test]
    fn ticks_are_round_and_cover_the_values() {
        let linear = |values: &[f64]| labels(AxisScale::linear(values, [0.0, 300.0]));
        assert_eq!(linear(&[0.31, 0.58]), "0.30 0.35 0.40 0.45 0.50 0.55 0.60");
        assert_eq!(linear(&[1.0, 3.0]), "1 2 3");
        assert!(linear(&[0.69312, 0.69318]).starts_with("6.9312e-1 6.931"));
        assert_eq!(linear(&[0.0, 0.0]), "-0.10 -0.05 0.00 0.05 0.10");
        assert_eq!(linear(&[f64::NAN]), "0.0 0.2 0.4 0.6 0.8 1.0");
        let rates = AxisScale::with_ticks_at_values(&[1e-2, 1e-4, 1e-3], [0.0, 300.0]);
        assert_eq!(rates.position(1e-3), 150.0);
        assert_eq!(labels(rates), "1e-4 1e-3 0.01");
    }
}
