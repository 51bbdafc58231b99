//! Means with 95% confidence intervals, pass@k, and measures of how well predictions fit.

mod intervals;

pub use self::intervals::{
    Estimate, ProblemScores, estimate_across_runs, estimate_difference, estimate_mean,
    is_proportion, student_interval,
};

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
