//! The `exact` grader: 1 if the text equals a reference answer once both are normalised.

use anyhow::Result;

use crate::grading::normalize::Normalization;
use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

pub struct ExactGrader<'a> {
    pub reference: ReferenceColumn<'a>,
    pub normalization: Normalization,
}

impl Grader for ExactGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        self.reference.blank_caveat(row)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference
            .grade_by_match(inputs, |text, reference| exact(text, reference, self.normalization))
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        Some(self.normalization.words(text).join(" ")).filter(|text| !text.is_empty())
    }

    fn reports_correct(&self) -> bool {
        true
    }
}

fn exact(text: &str, reference: &str, normalization: Normalization) -> bool {
    normalization.words(text) == normalization.words(reference)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_articles_and_punctuation_do_not_count() {
        for normalization in [Normalization::Standard, Normalization::Squad] {
            let exact = |text, reference| f64::from(exact(text, reference, normalization));
            assert_eq!(exact("The  Eiffel Tower.", "eiffel tower"), 1.0);
            assert_eq!(exact("Eiffel", "eiffel tower"), 0.0);
            assert_eq!([exact("", "A"), exact("a.", "A")], [0.0, 1.0]);
        }
    }
}
