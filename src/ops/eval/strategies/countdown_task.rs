//! Countdown as a task for `eval.strategies`. Its exact verifier needs no gold answer.

use super::sampler::GeneratedSample;
use super::task::{GradedOutput, ProblemOutput, StrategyTask};
use crate::ops::prelude::*;
use crate::strategies::Sample;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::strategies::read_sample;
use crate::tasks::countdown::verifier::{Verdict, VerdictScores};

pub struct CountdownTask {
    pub problems: Vec<Problem>,
    pub scores: VerdictScores,
}

impl StrategyTask for CountdownTask {
    fn read_samples(&self, generated: &[GeneratedSample]) -> Result<Vec<Sample>> {
        let samples = generated.iter().map(|GeneratedSample { id, completion, reward }| Sample {
            reward: *reward,
            ..read_sample(&self.problems[id.problem], &self.scores, completion.clone())
        });
        Ok(samples.collect())
    }

    fn grade(&self, outputs: &[ProblemOutput]) -> Result<Vec<GradedOutput>> {
        let grade = |ProblemOutput { problem, output }: &ProblemOutput| {
            let verdict = self.problems[*problem].verify(output.answer.as_deref());
            let score = self.scores.score_for(verdict);
            let passes = verdict == Verdict::Right;
            let columns = to_row(json!({
                "completion": output.completion,
                "expression": output.answer,
                "score": score,
                "correct": passes,
            }))?;
            Ok(GradedOutput { score: Some(score), passes, columns, part_scores: vec![] })
        };
        outputs.iter().map(grade).collect()
    }

    fn countdown_problem(&self, problem: usize) -> Option<&Problem> {
        self.problems.get(problem)
    }
}
