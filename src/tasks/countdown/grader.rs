//! The `countdown` grader, which scores a completion with the exact verifier.

use anyhow::{Context, Result};

use super::Problem;
use super::expression::evaluate;
use super::verifier::{Verdict, VerdictScores, extract_answer};
use crate::grading::{Grade, Grader, GraderInput, grade_each};
use crate::table::Row;

pub struct CountdownGrader(pub VerdictScores);

impl Grader for CountdownGrader {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        Problem::from_row(row).context("`grader` is countdown").map(|_| true)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            // What `extract` finds is the expression itself, with no answer block around it.
            let is_extracted = input.extracted != input.completion;
            let expression =
                extract_answer(input.extracted).or(is_extracted.then_some(input.extracted));
            let verdict = Problem::from_row(input.row)?.verify(expression);
            let correct = Some(verdict == Verdict::Right);
            Ok(Grade { correct, ..Grade::from_score(self.0.score_for(verdict)) })
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        evaluate(extract_answer(text).unwrap_or(text)).map(|evaluated| evaluated.value.to_string())
    }

    fn reports_correct(&self) -> bool {
        true
    }

    fn reads_thinking(&self) -> bool {
        true
    }
}
