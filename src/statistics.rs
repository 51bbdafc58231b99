//! Means with 95% confidence intervals, pass@k, and measures of how well predictions fit.

/// The 97.5% quantile of the standard normal distribution.
const Z: f64 = 1.959_964;

/// A mean with its 95% confidence interval. `low` and `high` are NaN if there were too few values.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// Clamps the interval to [0, 1] if all of `values` lie in that range.
    pub fn clamp_if_proportions(self, values: &[f64]) -> Self {
        if !values.iter().all(|value| (0.0..=1.0).contains(value)) {
            return self;
        }
        Self { low: self.low.clamp(0.0, 1.0), high: self.high.clamp(0.0, 1.0), ..self }
    }

    /// Returns the three numbers under the names `NAME`, `NAME_low` and `NAME_high`.
    pub fn named_values(self, name: &str) -> [(String, f64); 3] {
        [("", self.mean), ("_low", self.low), ("_high", self.high)]
            .map(|(suffix, value)| (format!("{name}{suffix}"), value))
    }
}

/// Returns the arithmetic mean, or NaN if there are no values.
pub fn mean(values: impl IntoIterator<Item = f64>) -> f64 {
    let mut sum = 0.0;
    let mut count = 0.0;
    for value in values {
        sum += value;
        count += 1.0;
    }
    sum / count
}

/// Returns the sample variance, with Bessel's correction.
pub fn variance(values: &[f64]) -> f64 {
    let centre = mean(values.iter().copied());
    values.iter().map(|value| (value - centre).powi(2)).sum::<f64>() / (values.len() as f64 - 1.0)
}

/// Returns the mean with Wilson's interval if every value is 0 or 1, and otherwise with Student's.
pub fn estimate_mean(values: &[f64]) -> Estimate {
    if values.iter().all(|&value| value == 0.0 || value == 1.0) {
        wilson_interval(values)
    } else {
        student_interval(values).clamp_if_proportions(values)
    }
}

fn wilson_interval(values: &[f64]) -> Estimate {
    let mean = mean(values.iter().copied());
    let count = values.len() as f64;
    let centre = (mean * count + Z * Z / 2.0) / (count + Z * Z);
    let margin = Z * (mean * (1.0 - mean) * count + Z * Z / 4.0).sqrt() / (count + Z * Z);
    Estimate {
        mean,
        low: (centre - margin).clamp(0.0, 1.0),
        high: (centre + margin).clamp(0.0, 1.0),
    }
}

/// Returns the mean with Student's t interval.
pub fn student_interval(values: &[f64]) -> Estimate {
    let mean = mean(values.iter().copied());
    let margin = t_quantile(values.len().saturating_sub(1)) * variance_of_mean(values).sqrt();
    Estimate { mean, low: mean - margin, high: mean + margin }
}

/// Returns the square of the mean's standard error.
fn variance_of_mean(values: &[f64]) -> f64 {
    variance(values) / values.len() as f64
}

/// Returns the mean score, with an interval that allows for variation between problems and between runs.
///
/// `problem_means` has each problem's score, averaged over the runs. Each set in `run_means` has each
/// run's score, averaged over the problems. The degrees of freedom are Satterthwaite's. Noise within
/// one run and problem is counted twice, so the interval errs on the wide side.
pub fn estimate_across_runs(problem_means: &[f64], run_means: &[&[f64]]) -> Estimate {
    let mut components: Vec<&[f64]> =
        run_means.iter().copied().filter(|runs| variance(runs) > 0.0).collect();
    if components.is_empty() {
        return student_interval(problem_means);
    }
    components.push(problem_means);
    let total_variance: f64 = components.iter().map(|values| variance_of_mean(values)).sum();
    let denominator: f64 = components
        .iter()
        .map(|values| variance_of_mean(values).powi(2) / (values.len() as f64 - 1.0))
        .sum();
    let degrees_of_freedom = total_variance.powi(2) / denominator;
    // The small addition keeps a whole number from being rounded down by floating-point error.
    let margin = t_quantile((degrees_of_freedom + 1e-9) as usize) * total_variance.sqrt();
    let mean = mean(problem_means.iter().copied());
    Estimate { mean, low: mean - margin, high: mean + margin }
}

/// Returns the 97.5% quantile of Student's t distribution.
///
/// It uses a table up to four degrees of freedom, and then a series that is right to two decimals.
/// A library's exact quantile would change stored results.
fn t_quantile(degrees_of_freedom: usize) -> f64 {
    const TABLE: [f64; 5] = [f64::NAN, 12.706, 4.303, 3.182, 2.776];
    let inverse = (degrees_of_freedom as f64).recip();
    let series = Z + inverse * (2.372_27 + inverse * (2.822_50 + inverse * 2.555_85));
    TABLE.get(degrees_of_freedom).copied().unwrap_or(series)
}

/// Returns the chance that `k` samples, taken without replacement, include a correct one.
pub fn pass_at_k(k: usize, num_correct: usize, num_samples: usize) -> f64 {
    let chance_of_wrong = |taken: usize| {
        (num_samples - num_correct).saturating_sub(taken) as f64 / (num_samples - taken) as f64
    };
    1.0 - (0..k).map(chance_of_wrong).product::<f64>()
}

/// Measures of how well predicted values match actual ones.
pub struct RegressionFit {
    pub pearson: f64,
    pub rmse: f64,
    pub r2: f64,
}

pub fn regression_fit(predicted: &[f64], actual: &[f64]) -> RegressionFit {
    let population_variance =
        |values: &[f64], centre: f64| mean(values.iter().map(|value| (value - centre).powi(2)));
    let predicted_mean = mean(predicted.iter().copied());
    let actual_mean = mean(actual.iter().copied());
    let predicted_variance = population_variance(predicted, predicted_mean);
    let actual_variance = population_variance(actual, actual_mean);
    let pairs = || predicted.iter().zip(actual);
    let covariance = mean(pairs().map(|(p, a)| (p - predicted_mean) * (a - actual_mean)));
    let mean_squared_error = mean(pairs().map(|(p, a)| (p - a).powi(2)));
    RegressionFit {
        pearson: covariance / (predicted_variance * actual_variance).sqrt(),
        rmse: mean_squared_error.sqrt(),
        r2: 1.0 - mean_squared_error / actual_variance,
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
        let proportion = estimate_mean(&[[1.0; 2].as_slice(), &[0.0; 8]].concat());
        assert_eq!(rounded([proportion.mean, proportion.low, proportion.high]), [0.2, 0.057, 0.51]);
        let scores = estimate_mean(&(1..=10).map(f64::from).collect::<Vec<_>>());
        assert_eq!(rounded([scores.mean, scores.low, scores.high]), [5.5, 3.334, 7.666]);
        assert!(student_interval(&[0.5]).low.is_nan());
    }

    #[test]
    fn runs_that_disagree_widen_an_interval_and_runs_that_agree_do_not() {
        let problems: Vec<f64> = (1..=10).map(f64::from).collect();
        let width = |runs: &[f64]| estimate_across_runs(&problems, &[runs]).high - 5.5;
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
