//! The `reward` grader: the score that a trained reward model gives the prompt and the completion.

use anyhow::Result;

use crate::engine::Job;
use crate::grading::{Grade, Grader, GraderInput};
use crate::model::text::rows;
use crate::table::Row;
use crate::train::reward::RewardModel;

const CHUNK_SIZE: usize = 128;

pub struct RewardModelGrader<'a> {
    pub job: &'a Job<'a>,
    pub model: &'a RewardModel,
}

impl Grader for RewardModelGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        rows::prompt_from_row(row).map(|_| true)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let prompts: Vec<_> =
            inputs.iter().map(|input| rows::prompt_from_row(input.row)).collect::<Result<_>>()?;
        let pairs: Vec<_> =
            prompts.iter().zip(inputs).map(|(prompt, input)| (prompt, input.extracted)).collect();
        let scores =
            self.job.in_chunks(&pairs, CHUNK_SIZE, "rows", |_, chunk| self.model.score(chunk))?;
        Ok(scores.into_iter().map(Grade::from_score).collect())
    }
}
