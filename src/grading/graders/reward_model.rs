//! The `reward` grader: the score that a trained reward model gives the prompt and the completion.

use anyhow::Result;

use crate::grading::{Grade, Grader, GraderInput};
use crate::model::text::rows;
use crate::table::Row;
use crate::train::reward::RewardModel;

pub struct RewardModelGrader(pub RewardModel);

impl Grader for RewardModelGrader {
    fn check_row(&self, row: &Row) -> Result<()> {
        rows::prompt_from_row(row).map(drop)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let prompts: Vec<_> =
            inputs.iter().map(|input| rows::prompt_from_row(input.row)).collect::<Result<_>>()?;
        let pairs: Vec<_> =
            prompts.iter().zip(inputs).map(|(prompt, input)| (prompt, input.completion)).collect();
        let scores = self.0.score(&pairs)?;
        Ok(scores.into_iter().map(|score| Grade { score, correct: None }).collect())
    }
}
