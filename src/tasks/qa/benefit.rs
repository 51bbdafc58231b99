//! What a search adds to an answer's score: measuring it, and what a gate predicts it from.

use std::collections::{HashMap, VecDeque};

use crate::engine::{ArtifactKind, Job};
use crate::inference::prompt_template::PromptTemplate;
use crate::model::Model;
use crate::model::text::tokenizer::Prompt;
use crate::table::Table;
use crate::table::identity::RowKey;
use crate::table::{Row, cell};
use crate::tasks::qa::benefit_predictor::{Evidence, states};
use crate::tasks::qa::prompts::ANSWER;
use anyhow::{Context, Result};

pub const GATE: ArtifactKind = ArtifactKind("gate");

const ENCODED_AT_ONCE: usize = 128;

/// For each row of `direct`, its score and that in `searched`, unless a grader gave none. A repeated question pairs in order.
pub fn both_scores(
    direct: &Table,
    searched: &Table,
    on: &[String],
) -> Result<Vec<Option<(f64, f64)>>> {
    let mut scores: HashMap<RowKey, VecDeque<Option<f64>>> = HashMap::new();
    searched.collect(|row| {
        let score = cell::nullable_number(&row, "score")?;
        scores.entry(RowKey::of(&row, on)?).or_default().push_back(score);
        Ok(())
    })?;
    direct.collect(|row| {
        let partner = scores.get_mut(&RowKey::of(&row, on)?).and_then(VecDeque::pop_front);
        let partner = partner.with_context(|| {
            format!(
                "`{}` has no row for this question; answer the same questions both ways",
                searched.name
            )
        })?;
        Ok(cell::nullable_number(&row, "score")?.zip(partner))
    })
}

/// All that a trained gate reads of a row.
pub struct Answered {
    prompt: Prompt,
    completion: String,
    probability: f64,
}

impl Answered {
    /// `None` if a server gave no answer, or no `logprob`.
    pub fn of(row: &Row) -> Result<Option<Self>> {
        let prompt = PromptTemplate::or_default(&None, ANSWER).render(row)?;
        let Some(log_prob) = cell::nullable_number(row, "logprob")? else { return Ok(None) };
        if cell::any(row, "completion")?.is_null() {
            return Ok(None);
        }
        let completion = format!(" {}", cell::text(row, "completion")?.trim());
        Ok(Some(Self { prompt, completion, probability: log_prob.exp() }))
    }
}

pub fn evidence(job: &Job, encoder: &Model, answers: &[&Answered]) -> Result<Vec<Evidence>> {
    let states = job.in_chunks((answers, ENCODED_AT_ONCE, "rows encoded"), |_, chunk| {
        let pairs = chunk.iter().map(|one| (&one.prompt, one.completion.as_str()));
        states(encoder, &Vec::from_iter(pairs))
    })?;
    let both = states.into_iter().zip(answers);
    Ok(both.map(|(state, one)| Evidence { state, probability: one.probability }).collect())
}
