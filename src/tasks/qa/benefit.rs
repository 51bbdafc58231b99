//! Measures the benefit of a search, which is what it adds to an answer's score, and gathers the
//! inputs from which a trained gate predicts that benefit.

use std::collections::{HashMap, VecDeque};

use anyhow::{Context, Result};

use super::benefit_predictor::{PredictorInput, embed_answers};
use super::prompts::ANSWER_PROMPT;
use crate::engine::{ArtifactKind, Job};
use crate::inference::prompt_template::PromptTemplate;
use crate::model::Model;
use crate::model::text::prompt::Prompt;
use crate::table::row_key::RowKey;
use crate::table::{Row, Table, cell};

/// The kind of a trained gate, which is an encoder's files and a `BenefitPredictor`.
pub const GATE: ArtifactKind = ArtifactKind("gate");

const ENCODER_CHUNK_SIZE: usize = 128;

/// The scores of a question's answers without a search and with one.
pub struct PairedScores {
    pub direct: f64,
    pub searched: f64,
}

/// Returns the direct score and the searched score for each row of `direct`, or `None` if a grader
/// left either empty.
///
/// Rows are paired by the columns `on`. The rows of a repeated question are paired in order.
pub fn paired_scores(
    direct: &Table,
    searched: &Table,
    on: &[String],
) -> Result<Vec<Option<PairedScores>>> {
    let mut searched_scores: HashMap<RowKey, VecDeque<Option<f64>>> = HashMap::new();
    searched.collect(|row| {
        let score = cell::nullable_number(&row, "score")?;
        searched_scores.entry(RowKey::from_row(&row, on)?).or_default().push_back(score);
        Ok(())
    })?;
    direct.collect(|row| {
        let key = RowKey::from_row(&row, on)?;
        let searched_score =
            searched_scores.get_mut(&key).and_then(VecDeque::pop_front).with_context(|| {
                format!(
                    "`{}` has no row for this question; answer the same questions both ways",
                    searched.name
                )
            })?;
        let scores = cell::nullable_number(&row, "score")?.zip(searched_score);
        Ok(scores.map(|(direct, searched)| PairedScores { direct, searched }))
    })
}

/// An answer that was given without a search. It is all that a trained gate reads of a row.
pub struct DirectAnswer {
    prompt: Prompt,
    completion: String,
    /// The probability that the model gave to the whole answer.
    probability: f64,
}

impl DirectAnswer {
    /// Returns `None` if the row's `completion` or `logprob` is null, as a server may leave them.
    pub fn from_row(row: &Row) -> Result<Option<Self>> {
        let prompt = PromptTemplate::or_default(&None, ANSWER_PROMPT).render(row)?;
        let Some(log_prob) = cell::nullable_number(row, "logprob")? else { return Ok(None) };
        if cell::required(row, "completion")?.is_null() {
            return Ok(None);
        }
        let completion = format!(" {}", cell::text(row, "completion")?.trim());
        Ok(Some(Self { prompt, completion, probability: log_prob.exp() }))
    }
}

/// Runs `encoder` over the answers, in resumable chunks, and returns the predictor's input for each.
pub fn predictor_inputs(
    job: &Job,
    encoder: &Model,
    answers: &[&DirectAnswer],
) -> Result<Vec<PredictorInput>> {
    let embeddings = job.in_chunks(answers, ENCODER_CHUNK_SIZE, "rows encoded", |_, chunk| {
        embed_answers(encoder, chunk.iter().map(|answer| (&answer.prompt, &*answer.completion)))
    })?;
    let inputs = embeddings
        .into_iter()
        .zip(answers)
        .map(|(embedding, answer)| PredictorInput { embedding, probability: answer.probability });
    Ok(inputs.collect())
}
