//! Holds the scores behind one row of `eval.compare`, and estimates their mean and differences.

use indexmap::IndexMap;

use crate::ops::prelude::*;
use crate::statistics::{
    Estimate, estimate_across_runs, estimate_difference, estimate_mean, is_proportion,
};
use crate::table::row_key::RowKey;

/// The scores of one group. Each is in both `by_problem` and `by_run`.
#[derive(Default)]
pub struct ScoreGroup {
    pub label_columns: Row,
    by_problem: IndexMap<RowKey, Problem>,
    /// A run is one combination of values on the axes of `over`, such as one seed.
    by_run: IndexMap<String, RunningMean>,
    pub num_unscored: usize,
    /// How many rows have another prompt than the first row of their problem.
    pub num_merged: usize,
    /// This covers the rows that have the column `tokens`.
    pub tokens: RunningMean,
    /// This is copied to the output from the group's first row.
    pub uses_verifier: Option<Value>,
}

struct Problem {
    scores: RunningMean,
    prompt: Option<RowKey>,
}

#[derive(Default)]
pub struct RunningMean {
    sum: f64,
    pub count: usize,
}

/// A group's mean score on each problem that it shares with the baseline, and the baseline's.
#[derive(Default)]
pub struct PairedScores {
    pub scores: Vec<f64>,
    pub baseline_scores: Vec<f64>,
}

impl RunningMean {
    pub fn add(&mut self, value: f64) {
        self.sum += value;
        self.count += 1;
    }

    pub fn mean(&self) -> f64 {
        self.sum / self.count as f64
    }
}

impl ScoreGroup {
    pub fn new(label_columns: Row, uses_verifier: Option<Value>) -> Self {
        Self { label_columns, uses_verifier, ..Self::default() }
    }

    pub fn add_score(&mut self, key: RowKey, prompt: Option<RowKey>, run: &str, score: f64) {
        let problem = self
            .by_problem
            .entry(key)
            .or_insert(Problem { scores: RunningMean::default(), prompt });
        problem.scores.add(score);
        self.num_merged += usize::from(problem.prompt != prompt);
        self.by_run.entry(run.to_owned()).or_default().add(score);
    }

    pub fn num_problems(&self) -> usize {
        self.by_problem.len()
    }

    pub fn run_means(&self) -> Vec<f64> {
        self.by_run.values().map(RunningMean::mean).collect()
    }

    /// Returns the mean over the problems. With several runs, the interval is widened to include the
    /// variation between them.
    pub fn estimate_mean(&self) -> Estimate {
        let means: Vec<f64> =
            self.by_problem.values().map(|problem| problem.scores.mean()).collect();
        let over_problems = estimate_mean(&means);
        if self.by_run.len() < 2 {
            return over_problems;
        }
        let estimate = over_problems.widened_to(estimate_across_runs(&means, &[&self.run_means()]));
        if means.iter().all(is_proportion) {
            estimate.within_range(0.0, 1.0, means.len())
        } else {
            estimate
        }
    }

    pub fn pair_with(&self, baseline: &Self) -> PairedScores {
        let pairs = self.by_problem.iter().filter_map(|(key, problem)| {
            Some((problem.scores.mean(), baseline.by_problem.get(key)?.scores.mean()))
        });
        let (scores, baseline_scores) = pairs.unzip();
        PairedScores { scores, baseline_scores }
    }

    /// Returns the mean difference by problem, with its interval. If both groups have the same runs,
    /// those are paired too. Otherwise the variation between the runs of each group counts.
    pub fn difference_from(&self, baseline: &Self, paired: &PairedScores) -> Estimate {
        let PairedScores { scores, baseline_scores } = paired;
        let over_problems = estimate_difference(scores, baseline_scores);
        if self.by_run.len() < 2 && baseline.by_run.len() < 2 {
            return over_problems;
        }
        let differences: Vec<f64> =
            scores.iter().zip(baseline_scores).map(|(own, other)| own - other).collect();
        let run_differences: Option<Vec<f64>> = (self.by_run.iter())
            .map(|(run, scores)| Some(scores.mean() - baseline.by_run.get(run)?.mean()))
            .collect();
        let estimate = over_problems.widened_to(match run_differences {
            Some(runs) if runs.len() == baseline.by_run.len() => {
                estimate_across_runs(&differences, &[&runs])
            }
            _ => estimate_across_runs(&differences, &[&self.run_means(), &baseline.run_means()]),
        });
        let is_bounded = scores.iter().chain(baseline_scores).all(is_proportion);
        if is_bounded { estimate.within_range(-1.0, 1.0, scores.len()) } else { estimate }
    }
}
