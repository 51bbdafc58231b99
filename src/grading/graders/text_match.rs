//! The `match` grader: 1 if the trimmed text equals a reference answer.

use anyhow::Result;

use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

pub struct MatchGrader<'a> {
    pub reference: ReferenceColumn<'a>,
    pub ignore_case: bool,
}

/// Trims `text`, and with `ignore_case` puts it in lower case.
pub(super) fn comparable(text: &str, ignore_case: bool) -> String {
    if ignore_case { text.trim().to_lowercase() } else { text.trim().to_owned() }
}

impl Grader for MatchGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        self.reference.blank_caveat(row)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference.grade_by_match(inputs, |text, reference| {
            comparable(text, self.ignore_case) == comparable(reference, self.ignore_case)
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        Some(comparable(text, self.ignore_case)).filter(|text| !text.is_empty())
    }

    fn reports_correct(&self) -> bool {
        true
    }
}
