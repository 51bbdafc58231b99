//! What `eval.strategies` needs to know about a task.

use super::sampler::GeneratedSample;
use crate::ops::prelude::*;
use crate::strategies::{Sample, StrategyOutput};
use crate::tasks::countdown::Problem;

/// Reads samples for the strategies, and grades the answers that they choose.
pub trait StrategyTask {
    /// Extracts and verifies each sample's answer. This must not depend on a gold answer.
    fn read_samples(&self, generated: &[GeneratedSample]) -> Result<Vec<Sample>>;

    /// Grades each output. This is the only place where a gold answer is read.
    fn grade(&self, outputs: &[ProblemOutput]) -> Result<Vec<GradedOutput>>;

    /// Returns the problem for the strategies that only suit Countdown.
    fn countdown_problem(&self, _problem: usize) -> Option<&Problem> {
        None
    }
}

/// What a strategy answered to one problem.
pub struct ProblemOutput {
    pub problem: usize,
    pub output: StrategyOutput,
}

/// The grade of a `ProblemOutput`.
pub struct GradedOutput {
    pub score: Option<f64>,
    /// Whether it got full marks.
    pub passes: bool,
    /// The columns that describe the answer and its grade, from `completion` on.
    pub columns: Row,
    /// The numbers among those columns that are metrics too, besides `score`.
    pub part_scores: Vec<(String, f64)>,
}
