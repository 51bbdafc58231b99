//! The `contains` grader: 1 if the text holds a reference answer.

use anyhow::Result;

use super::text_match::comparable;
use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

pub struct ContainsGrader<'a> {
    pub reference: ReferenceColumn<'a>,
    pub ignore_case: bool,
}

impl Grader for ContainsGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        self.reference.blank_caveat(row)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference.grade_by_match(inputs, |text, reference| {
            let reference = comparable(reference, self.ignore_case);
            // Every text contains the empty one, which would make a blank answer always right.
            !reference.is_empty() && comparable(text, self.ignore_case).contains(&reference)
        })
    }

    fn reports_correct(&self) -> bool {
        true
    }
}
