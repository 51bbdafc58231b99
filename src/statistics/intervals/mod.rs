//! 95% confidence intervals for means and for paired differences.

use indexmap::IndexMap;
use serde_json::Value;

use super::{mean, variance};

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
    /// Fits the interval to `count` values that can lie anywhere from `min` to `max`, and no further.
    ///
    /// A sample often holds none of a rare kind of value, and then shows too little spread or none.
    /// So the interval allows for as many unseen values at either end as Wilson's would.
    pub fn within_range(self, min: f64, max: f64, count: usize) -> Self {
        let unseen_share = Z * Z / (count as f64 + Z * Z);
        let toward = |end: f64| self.mean + unseen_share * (end - self.mean);
        let guard = Self { low: toward(min), high: toward(max), ..self };
        let Self { low, high, .. } = self.widened_to(guard);
        Self { low: low.clamp(min, max), high: high.clamp(min, max), ..self }
    }

    /// Returns the estimate with an interval that also covers that of `other`, if it has one itself.
    pub fn widened_to(self, other: Self) -> Self {
        if self.low.is_nan() {
            return self;
        }
        Self { low: self.low.min(other.low), high: self.high.max(other.high), ..self }
    }

    /// Returns the three numbers under the names `NAME`, `NAME_low` and `NAME_high`.
    pub fn named_values(self, name: &str) -> [(String, f64); 3] {
        [("", self.mean), ("_low", self.low), ("_high", self.high)]
            .map(|(suffix, value)| (format!("{name}{suffix}"), value))
    }

    /// Returns `named_values` as the cells of a row. A NaN becomes null.
    pub fn columns(self, name: &str) -> [(String, Value); 3] {
        self.named_values(name).map(|(column, value)| (column, Value::from(value)))
    }
}

/// Scores of which several may belong to one problem, and so are not independent.
pub struct ProblemScores<K> {
    scores: Vec<f64>,
    /// The scores that have no problem in common with any other.
    lone_scores: Vec<f64>,
    /// The sum and the count of each other problem's scores.
    by_problem: IndexMap<K, (f64, f64)>,
}

impl<K> Default for ProblemScores<K> {
    fn default() -> Self {
        Self { scores: vec![], lone_scores: vec![], by_problem: IndexMap::new() }
    }
}

impl<K: std::hash::Hash + Eq> ProblemScores<K> {
    pub fn add(&mut self, problem: Option<K>, score: f64) {
        self.scores.push(score);
        match problem {
            Some(problem) => {
                let (sum, count) = self.by_problem.entry(problem).or_default();
                *sum += score;
                *count += 1.0;
            }
            None => self.lone_scores.push(score),
        }
    }

    /// Returns the mean of all the scores, with an interval in which each problem counts once.
    pub fn estimate(&self) -> Estimate {
        let num_problems = self.lone_scores.len() + self.by_problem.len();
        if num_problems == self.scores.len() {
            return estimate_mean(&self.scores);
        }
        // These have the variance of a ratio estimator. With equal counts, they are the problems' means.
        let mean = mean(self.scores.iter().copied());
        let mean_count = self.scores.len() as f64 / num_problems as f64;
        let totals = self
            .lone_scores
            .iter()
            .map(|&score| (score, 1.0))
            .chain(self.by_problem.values().copied());
        let values: Vec<f64> =
            totals.map(|(sum, count)| mean + (sum - count * mean) / mean_count).collect();
        let estimate = if self.scores.iter().all(is_proportion) {
            bounded_interval(&values, 0.0, 1.0)
        } else {
            student_interval(&values)
        };
        Estimate { mean, ..estimate }
    }
}

pub fn is_proportion(value: &f64) -> bool {
    (0.0..=1.0).contains(value)
}

fn is_binary(value: &f64) -> bool {
    *value == 0.0 || *value == 1.0
}

/// Returns the mean of `scores` minus that of `baseline`, which has a score for the same problems.
/// The interval is Tango's if every score is 0 or 1, and otherwise Student's. That is widened for skew
/// if every score is from 0 to 1.
pub fn estimate_difference(scores: &[f64], baseline: &[f64]) -> Estimate {
    let differences: Vec<f64> =
        scores.iter().zip(baseline).map(|(score, other)| score - other).collect();
    let all = || scores.iter().chain(baseline);
    if !differences.is_empty() && all().all(is_binary) {
        tango_interval(&differences)
    } else if all().all(is_proportion) {
        bounded_interval(&differences, -1.0, 1.0)
    } else {
        student_interval(&differences)
    }
}

/// Returns the differences that a score test does not reject (Tango, 1998). Each of `differences` is
/// -1, 0 or 1.
fn tango_interval(differences: &[f64]) -> Estimate {
    let count = differences.len() as f64;
    let [wins, losses] = [1.0, -1.0]
        .map(|wanted| differences.iter().filter(|&&value| value == wanted).count() as f64);
    let is_accepted = |delta: f64| {
        // This is the likeliest chance of a loss, given that the true difference is `delta`.
        let linear = (2.0 * count - wins + losses) * delta - wins - losses;
        let root = (linear * linear + 8.0 * count * losses * delta * (1.0 - delta)).max(0.0).sqrt();
        let loss_chance = (root - linear) / (4.0 * count);
        (wins - losses - count * delta).powi(2)
            <= Z * Z * count * (2.0 * loss_chance + delta * (1.0 - delta))
    };
    let mean = (wins - losses) / count;
    let bisect_toward = |end: f64| {
        let (mut accepted, mut rejected) = (mean, end);
        for _ in 0..60 {
            let middle = accepted.midpoint(rejected);
            *(if is_accepted(middle) { &mut accepted } else { &mut rejected }) = middle;
        }
        accepted
    };
    let low = bisect_toward(-1.0).min(rare_exception_bound(count - losses, count) - 1.0);
    let high = bisect_toward(1.0).max(1.0 - rare_exception_bound(count - wins, count));
    Estimate { mean, low, high }
}

/// Returns Poisson's lower bound on the share of a kind of which one to three were seen, and otherwise
/// infinity. A score test rejects too much there (Brown, Cai and DasGupta, 2001).
fn rare_exception_bound(num_seen: f64, count: f64) -> f64 {
    const MEANS: [f64; 4] = [f64::INFINITY, 0.0513, 0.355, 0.818];
    MEANS.get(num_seen as usize).map_or(f64::INFINITY, |mean| mean / count)
}

/// Returns the mean with Wilson's interval if every value is 0 or 1, and otherwise with Student's.
/// That is widened for skew if every value is from 0 to 1.
pub fn estimate_mean(values: &[f64]) -> Estimate {
    if values.iter().all(is_binary) {
        wilson_interval(values)
    } else if values.iter().all(is_proportion) {
        bounded_interval(values, 0.0, 1.0)
    } else {
        student_interval(values)
    }
}

fn wilson_interval(values: &[f64]) -> Estimate {
    wilson_interval_of(mean(values.iter().copied()), values.len() as f64)
}

fn wilson_interval_of(mean: f64, count: f64) -> Estimate {
    let centre = (mean * count + Z * Z / 2.0) / (count + Z * Z);
    let margin = Z * (mean * (1.0 - mean) * count + Z * Z / 4.0).sqrt() / (count + Z * Z);
    Estimate {
        mean,
        low: (centre - margin).clamp(0.0, 1.0),
        high: (centre + margin).clamp(0.0, 1.0),
    }
}

/// Returns Student's interval for values from `min` to `max`, widened on the side to which they are
/// skewed.
///
/// It is widened to cover Wilson's interval for a sample with the same mean and standard error, in
/// which every value is this sample's least or greatest.
fn bounded_interval(values: &[f64], min: f64, max: f64) -> Estimate {
    let mut estimate = student_interval(values);
    let (least, most) =
        values.iter().fold((max, min), |(least, most), &value| (value.min(least), value.max(most)));
    let (share, span) = ((estimate.mean - least) / (most - least), most - least);
    let count = share * (1.0 - share) * span * span / variance_of_mean(values);
    if count.is_finite() && count > 0.0 {
        let Estimate { low, high, .. } = wilson_interval_of(share, count);
        estimate = estimate.widened_to(Estimate {
            low: least + low * span,
            high: least + high * span,
            ..estimate
        });
    }
    estimate.within_range(min, max, values.len())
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

#[cfg(test)]
mod tests;
