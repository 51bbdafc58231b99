//! Turns a stage's graders into the rewards of a reinforcement learning step.

use crate::grading::weighted_sum::{ModelOutput, WeightedSum};
use crate::inference::generation::EncodedPrompt;
use crate::model::Model;
use crate::ops::prelude::*;
use crate::table::Table;
use crate::train::rl::{Reward, RewardRequest};

/// Grades each sampled completion against the row of its prompt.
pub struct RolloutGrader<'a> {
    job: &'a Job<'a>,
    grader: &'a WeightedSum<'a>,
    rows: Vec<PromptRow>,
}

/// What a grader needs to know about a prompt.
struct PromptRow {
    row: Row,
    location: String,
    starts_in_thinking: bool,
}

impl<'a> RolloutGrader<'a> {
    pub fn new(
        job: &'a Job<'a>,
        grader: &'a WeightedSum<'a>,
        policy: &Model,
        data: &Table,
        prompts: &[EncodedPrompt],
    ) -> Result<Self> {
        let rows = prompts.iter().enumerate().map(|(index, prompt)| {
            // A `trace` from an earlier stage would be mistaken for the policy's own thinking.
            let mut row = prompt.row.clone();
            row.shift_remove("trace");
            Ok(PromptRow {
                row,
                location: data.describe_row(index),
                starts_in_thinking: policy.tokenizer.ends_in_thinking(&prompt.tokens)?,
            })
        });
        Ok(Self { job, grader, rows: rows.collect::<Result<_>>()? })
    }

    /// Returns one reward for each request. A judge's unusable reply gives a reward with no score.
    pub fn grade(&self, requests: &[RewardRequest]) -> Result<Vec<Reward>> {
        let outputs = requests.iter().map(|request| {
            let PromptRow { row, location, starts_in_thinking } = &self.rows[request.prompt_index];
            ModelOutput {
                row,
                location,
                text: request.completion,
                starts_in_thinking: *starts_in_thinking,
            }
        });
        let outputs: Vec<_> = outputs.collect();
        let grades = self.job.unlogged(|| self.grader.grade(&outputs))?;
        let rewards = grades.iter().map(|grade| Reward {
            score: grade.score,
            parts: grade.part_scores().map(|(name, score)| (name.to_owned(), score)).collect(),
        });
        Ok(rewards.collect())
    }
}
