//! Means with their 95% intervals, and the fit of predictions.

const Z: f64 = 1.959_964;

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    /// Not numbers where there are too few values to tell.
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Keeps the interval between 0 and 1 if all of `values` are.
    pub fn within_range_of(self, values: &[f64]) -> Self {
        let are_shares = values.iter().all(|value| (0.0..=1.0).contains(value));
        let [low, high] =
            [self.low, self.high].map(|end| if are_shares { end.clamp(0.0, 1.0) } else { end });
        Self { low, high, ..self }
    }

    /// As `NAME`, `NAME_low` and `NAME_high`.
    pub fn named(self, name: &str) -> [(String, f64); 3] {
        [("", self.mean), ("_low", self.low), ("_high", self.high)]
            .map(|(suffix, value)| (format!("{name}{suffix}"), value))
    }
}

pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let (sum, count) =
        values.into_iter().fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / count
}

/// With Bessel's correction.
pub fn variance(values: &[f64]) -> f64 {
    let centre = mean(values.iter().copied());
    values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (values.len() as f64 - 1.0)
}

/// Wilson's interval if every value is 0 or 1, and otherwise Student's.
pub fn estimate(values: &[f64]) -> Estimate {
    if !values.iter().all(|&value| value == 0.0 || value == 1.0) {
        return student_interval(values).within_range_of(values);
    }
    let (mean, count) = (mean(values.iter().copied()), values.len() as f64);
    let centre = (mean * count + Z * Z / 2.0) / (count + Z * Z);
    let margin = Z * (mean * (1.0 - mean) * count + Z * Z / 4.0).sqrt() / (count + Z * Z);
    Estimate {
        mean,
        low: (centre - margin).clamp(0.0, 1.0),
        high: (centre + margin).clamp(0.0, 1.0),
    }
}

pub fn student_interval(values: &[f64]) -> Estimate {
    let mean = mean(values.iter().copied());
    let margin = t_quantile(values.len().saturating_sub(1))
        * (variance(values) / values.len() as f64).sqrt();
    Estimate { mean, low: mean - margin, high: mean + margin }
}

/// The mean of `problems`, with an interval that allows for their luck and for that of each set of `runs`:
/// the same scores, averaged the other way. The degrees of freedom are Satterthwaite's. Noise within one
/// run and problem is counted twice, so the interval errs on the wide side.
pub fn across_runs(problems: &[f64], runs: &[&[f64]]) -> Estimate {
    let varied = Vec::from_iter(runs.iter().copied().filter(|runs| variance(runs) > 0.0));
    if varied.is_empty() {
        return student_interval(problems);
    }
    let parts = varied
        .into_iter()
        .chain([problems])
        .map(|values| (variance(values) / values.len() as f64, values.len() as f64 - 1.0));
    let total: f64 = parts.clone().map(|(variance, _)| variance).sum();
    let freedom =
        total.powi(2) / parts.map(|(variance, freedom)| variance.powi(2) / freedom).sum::<f64>();
    let (mean, margin) =
        (mean(problems.iter().copied()), t_quantile((freedom + 1e-9) as usize) * total.sqrt());
    Estimate { mean, low: mean - margin, high: mean + margin }
}

/// The 97.5% point. From five degrees of freedom on, the series is right to two decimals.
fn t_quantile(freedom: usize) -> f64 {
    let step = (freedom as f64).recip();
    let series = Z + step * (2.372_27 + step * (2.822_50 + step * 2.555_85));
    [f64::NAN, 12.706, 4.303, 3.182, 2.776].get(freedom).copied().unwrap_or(series)
}

/// The chance that `k` of the `drawn` samples, of which `right` are right, include a right one.
pub fn pass_at_k(k: usize, right: usize, drawn: usize) -> f64 {
    let all_wrong =
        (0..k).map(|taken| (drawn - right).saturating_sub(taken) as f64 / (drawn - taken) as f64);
    1.0 - all_wrong.product::<f64>()
}

pub struct RegressionFit {
    pub pearson: f64,
    pub rmse: f64,
    pub r2: f64,
}

pub fn regression_fit(predicted: &[f64], actual: &[f64]) -> RegressionFit {
    let pairs = || predicted.iter().zip(actual);
    let [predicted_mean, actual_mean] =
        [predicted, actual].map(|values| mean(values.iter().copied()));
    let spread =
        |values: &[f64], centre: f64| mean(values.iter().map(|value| (value - centre).powi(2)));
    let covariance = mean(pairs().map(|(p, a)| (p - predicted_mean) * (a - actual_mean)));
    let error = mean(pairs().map(|(p, a)| (p - a).powi(2)));
    RegressionFit {
        pearson: covariance
            / (spread(predicted, predicted_mean) * spread(actual, actual_mean)).sqrt(),
        rmse: error.sqrt(),
        r2: 1.0 - error / spread(actual, actual_mean),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rounded(values: [f64; 3]) -> [f64; 3] {
        values.map(|value| (value * 1000.0).round() / 1000.0)
    }

    #[test]
    fn intervals_are_those_of_the_textbooks() {
        let shares = estimate(&[[1.0; 2].as_slice(), &[0.0; 8]].concat());
        assert_eq!(rounded([shares.mean, shares.low, shares.high]), [0.2, 0.057, 0.51]);
        let scores = estimate(&(1..=10).map(f64::from).collect::<Vec<_>>());
        assert_eq!(rounded([scores.mean, scores.low, scores.high]), [5.5, 3.334, 7.666]);
        assert!(student_interval(&[0.5]).low.is_nan());
    }

    #[test]
    fn runs_that_disagree_widen_an_interval_and_runs_that_agree_do_not() {
        let problems = Vec::from_iter((1..=10).map(f64::from));
        let width = |runs: &[f64]| across_runs(&problems, &[runs]).high - 5.5;
        assert!((width(&[5.5; 3]) - 2.166).abs() < 1e-3);
        // Variances of 0.917 and 3 on 9 and 2 degrees of freedom, which pool to 3.
        assert!((width(&[2.5, 5.5, 8.5]) - 3.182 * 3.9167f64.sqrt()).abs() < 1e-3);
    }

    #[test]
    fn pass_at_k_counts_the_subsets_that_hold_a_right_sample() {
        assert_eq!(rounded([1, 2, 3].map(|k| pass_at_k(k, 2, 4))), [0.5, 0.833, 1.0]);
        assert_eq!(pass_at_k(4, 0, 4), 0.0);
    }

    #[test]
    fn a_shifted_prediction_correlates_but_fits_badly() {
        let RegressionFit { pearson, rmse, r2 } =
            regression_fit(&[2.0, 3.0, 4.0], &[1.0, 2.0, 3.0]);
        assert_eq!(rounded([pearson, rmse, r2]), [1.0, 1.0, -0.5]);
    }
}
