//! Reads a row's reference answers, and compares completions with them.

use anyhow::Result;
use serde_json::Value;

use super::{Grade, GraderInput, grade_each};
use crate::table::{Row, cell};

/// The column that holds the reference answer unless `answer_column` names another.
pub const ANSWER: &str = "answer";

/// The gold answer, its grade, and the columns in which well-known data sets repeat them.
pub const GOLD_COLUMNS: [&str; 5] = [ANSWER, "score", "correct", "correct_answer", "A"];

/// The name of the column that holds one reference answer, or a list of accepted answers.
#[derive(Clone, Copy)]
pub struct ReferenceColumn<'a>(pub &'a str);

impl ReferenceColumn<'_> {
    /// Returns the accepted answers. There are none where the column is null.
    pub fn answers(self, row: &Row) -> Result<Vec<String>> {
        Ok(match cell::required(row, self.0)? {
            Value::Null => vec![],
            Value::Array(answers) => {
                let answers = answers.iter().filter(|answer| !answer.is_null());
                answers.map(|answer| cell::display(answer).into_owned()).collect()
            }
            _ => vec![cell::text(row, self.0)?.into_owned()],
        })
    }

    /// Returns whether `row` has an answer, and fails if it lacks the column.
    pub fn is_given(self, row: &Row) -> Result<bool> {
        self.answers(row)?;
        Ok(cell::optional(row, self.0).is_some())
    }

    /// Returns a `Grader::caveat` for a row whose answer is an empty text or an empty list.
    pub fn blank_caveat(self, row: &Row) -> Option<&'static str> {
        let is_blank = cell::optional(row, self.0).is_some() && !cell::is_given(row, self.0);
        is_blank.then_some(
            "the reference answer is blank, and was graded all the same; a null one is left out",
        )
    }

    /// Returns whether one of the row's answers satisfies `predicate`.
    pub fn any_answer(self, row: &Row, predicate: impl Fn(&str) -> bool) -> bool {
        self.answers(row).is_ok_and(|answers| answers.iter().any(|answer| predicate(answer)))
    }

    /// Grades each input by its highest `similarity(text, reference)` over its row's answers.
    pub fn grade_by_similarity(
        self,
        inputs: &[GraderInput],
        similarity: impl Fn(&str, &str) -> f64,
    ) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let references = self.answers(input.row)?;
            let scores = references.iter().map(|reference| similarity(input.extracted, reference));
            Ok(Grade::from_score(scores.fold(0.0, f64::max)))
        })
    }

    /// Grades an input as correct if `is_match(text, reference)` holds for one of its row's answers.
    pub fn grade_by_match(
        self,
        inputs: &[GraderInput],
        is_match: impl Fn(&str, &str) -> bool,
    ) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let references = self.answers(input.row)?;
            let is_correct =
                references.iter().any(|reference| is_match(input.extracted, reference));
            Ok(Grade::from_correct(is_correct))
        })
    }
}
