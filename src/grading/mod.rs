//! Scores a model's completions, for evaluation and as rewards. Nothing here knows a particular task.
//!
//! To add a grader, implement `Grader` in a new file of `graders/`, and list it in `ops/grader_config.rs`.

pub mod graders;
pub mod judge_reply;
mod normalize;
pub mod rating;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::table::{Row, cell};

/// A way to score completions.
pub trait Grader {
    /// Fails if `row` lacks something that this grader reads, so that a stage stops before any long work.
    fn check_row(&self, row: &Row) -> Result<()>;

    /// Returns one grade for each input, in order.
    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>>;
}

/// A completion to grade, with the row that it answers.
#[derive(Clone, Copy)]
pub struct GraderInput<'a> {
    pub row: &'a Row,
    pub completion: &'a str,
}

/// What a grader gives one completion.
#[derive(Serialize, Deserialize)]
pub struct Grade {
    pub score: f64,
    /// Whether the answer is right. Only graders that tell right from wrong set it.
    pub correct: Option<bool>,
}

/// Returns the accepted answers of a row, whose `answer` is one answer or a list of them.
pub fn reference_answers(row: &Row) -> Result<Vec<String>> {
    Ok(match row.get("answer") {
        Some(Value::Array(answers)) => {
            answers.iter().map(|answer| cell::display(answer).into_owned()).collect()
        }
        _ => vec![cell::text(row, "answer")?.into_owned()],
    })
}

/// Grades each completion by its highest `similarity` to one of its row's reference answers.
fn grade_by_similarity(
    inputs: &[GraderInput],
    similarity: fn(&str, &str) -> f64,
) -> Result<Vec<Grade>> {
    let grade = |input: &GraderInput| {
        let references = reference_answers(input.row)?;
        let scores = references.iter().map(|reference| similarity(input.completion, reference));
        Ok(Grade { score: scores.fold(0.0, f64::max), correct: None })
    };
    inputs.iter().map(grade).collect()
}
