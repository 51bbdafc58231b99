//! Scores a model's completions, for evaluation and as rewards. Nothing here knows a particular task.
//!
//! To add a grader, implement `Grader` in a new file of `graders/`, and list it in `ops/grader_config/`.

pub mod extract;
pub mod graders;
mod judge_reply;
pub mod normalize;
mod numbers;
pub mod rating;
mod reference;
pub mod weighted_sum;

use anyhow::{Context, Result};

pub use self::reference::{ANSWER, GOLD_COLUMNS, ReferenceColumn};
use crate::table::Row;

/// A way to score completions.
pub trait Grader {
    /// Returns whether this grader applies to `row`, which it does not where the reference answer is null.
    /// Fails if the row lacks a column that the grader reads, so that a stage stops before any long work.
    fn applies_to(&self, _row: &Row) -> Result<bool> {
        Ok(true)
    }

    /// Returns why the grade of `row` may mislead, in words that follow "in 3 rows, ".
    fn caveat(&self, _row: &Row) -> Option<&'static str> {
        None
    }

    /// Returns one grade for each input, in order. An error must name the input's `location`.
    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>>;

    /// Returns a form of `text` that is the same for all the answers that this grader takes to be equal.
    /// Majority voting counts these. `None` means that the text gives no answer.
    fn canonical_answer(&self, text: &str) -> Option<String> {
        Some(text.trim().to_owned()).filter(|text| !text.is_empty())
    }

    /// Whether every score is 0 or 1, and is reported as `correct` too.
    fn reports_correct(&self) -> bool {
        false
    }

    /// Whether the grader finds its answer anywhere in the model's output, thinking included.
    fn reads_thinking(&self) -> bool {
        false
    }

    /// Is called once, after the last grade. A user's program may still fail the stage here.
    fn finish(&self) -> Result<()> {
        Ok(())
    }
}

/// A completion to grade, with the row that it answers.
#[derive(Clone, Copy)]
pub struct GraderInput<'a> {
    pub row: &'a Row,
    /// Names the row in errors, as in "row 3 of `answers`".
    pub location: &'a str,
    /// The model's output without its thinking.
    pub completion: &'a str,
    /// The model's thinking, which is empty if there was none.
    pub trace: &'a str,
    /// The text to grade: what `extract` found, or else the whole completion.
    pub extracted: &'a str,
}

impl GraderInput<'_> {
    /// Returns the row with `completion`, `extracted` and `trace`, as a template or a program reads it.
    pub fn to_row(self) -> Row {
        let mut row = self.row.clone();
        row.insert("completion".to_owned(), self.completion.into());
        row.insert("extracted".to_owned(), self.extracted.into());
        row.insert("trace".to_owned(), self.trace.into());
        row
    }
}

/// What a grader gives one completion. The default has no score: the grader does not apply to the row.
#[derive(Clone, Default)]
pub struct Grade {
    pub score: Option<f64>,
    /// Whether the answer is right. Only graders that tell right from wrong set it.
    pub correct: Option<bool>,
    /// Why there is no score although there should be one, as when a judge's reply has no number.
    pub error: Option<String>,
    /// Further results of the grader, which become columns. Those that are numbers are metrics too.
    pub details: Row,
}

impl Grade {
    pub fn from_score(score: f64) -> Self {
        Self { score: Some(score), ..Self::default() }
    }

    pub fn from_correct(correct: bool) -> Self {
        Self { correct: Some(correct), ..Self::from_score(correct.into()) }
    }

    pub fn from_error(error: String) -> Self {
        Self { error: Some(error), ..Self::default() }
    }
}

/// Grades each input on its own, and adds its location to any error.
pub fn grade_each(
    inputs: &[GraderInput],
    grade: impl Fn(&GraderInput) -> Result<Grade>,
) -> Result<Vec<Grade>> {
    inputs.iter().map(|input| grade(input).with_context(|| input.location.to_owned())).collect()
}
