//! The `f1` grader: HotpotQA's F1 score over the words of the completion and of a reference answer.

use anyhow::Result;

use crate::grading::normalize::Normalization;
use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

pub struct F1Grader<'a> {
    pub reference: ReferenceColumn<'a>,
    pub normalization: Normalization,
}

impl Grader for F1Grader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        self.reference.blank_caveat(row)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference
            .grade_by_similarity(inputs, |text, reference| f1(text, reference, self.normalization))
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        Some(self.normalization.words(text).join(" ")).filter(|text| !text.is_empty())
    }
}

pub fn f1(text: &str, reference: &str, normalization: Normalization) -> f64 {
    let answer = normalization.words(text);
    let mut reference = normalization.words(reference);
    // HotpotQA gives no partial credit on a yes-or-no question.
    let is_yes_or_no = |words: &[String]| ["yes", "no", "noanswer"].contains(&&*words.join(" "));
    if answer != reference && (is_yes_or_no(&answer) || is_yes_or_no(&reference)) {
        return 0.0;
    }
    let total_words = answer.len() + reference.len();
    let mut shared_words = 0;
    for word in &answer {
        if let Some(position) = reference.iter().position(|other| other == word) {
            reference.swap_remove(position);
            shared_words += 1;
        }
    }
    2.0 * f64::from(shared_words) / total_words.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overlap_counts_each_word_once_and_yes_or_no_gets_no_partial_credit() {
        let f1 = |text, reference| f1(text, reference, Normalization::Standard);
        assert_eq!(f1("red red fox", "red dog"), 0.4);
        assert_eq!(f1("yes it is", "yes"), 0.0);
        assert_eq!(f1("", ""), 0.0);
        assert_eq!(f1("A", "A"), 1.0);
    }
}
