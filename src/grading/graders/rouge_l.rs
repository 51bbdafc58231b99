//! The `rouge_l` grader: ROUGE-L's F-measure, as Google's `rouge-score` package computes it without stemming.

use anyhow::Result;

use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

pub struct RougeLGrader<'a> {
    pub reference: ReferenceColumn<'a>,
}

impl Grader for RougeLGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        let is_mostly_other = |answer: &str| {
            let letters = answer.chars().filter(|c| c.is_alphabetic());
            2 * letters.clone().filter(char::is_ascii).count() < letters.count()
        };
        let caveat = "most of the reference answer is not in ASCII letters, which `rouge_l` ignores; `chrf` reads any script";
        self.reference
            .any_answer(row, is_mostly_other)
            .then_some(caveat)
            .or(self.reference.blank_caveat(row))
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference.grade_by_similarity(inputs, rouge_l)
    }
}

fn rouge_l(text: &str, reference: &str) -> f64 {
    let text = text.to_lowercase();
    let reference = reference.to_lowercase();
    let text = tokenize(&text);
    let reference = tokenize(&reference);
    let common = longest_common_subsequence(&text, &reference);
    2.0 * common as f64 / (text.len() + reference.len()).max(1) as f64
}

/// As in `rouge-score`, a word is a run of ASCII letters and digits.
fn tokenize(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect()
}

fn longest_common_subsequence(left: &[&str], right: &[&str]) -> usize {
    // `lengths[n]` is the answer for the words of `left` so far and the first `n` of `right`.
    let mut lengths = vec![0; right.len() + 1];
    for word in left {
        let mut diagonal = 0;
        for (n, other) in right.iter().enumerate() {
            let length = if word == other { diagonal + 1 } else { lengths[n].max(lengths[n + 1]) };
            diagonal = std::mem::replace(&mut lengths[n + 1], length);
        }
    }
    lengths[right.len()]
}

#[cfg(test)]
mod tests {
    use super::rouge_l;

    #[test]
    fn words_count_only_in_their_order() {
        assert_eq!(rouge_l("The cat, the hat!", "the hat and the cat"), 4.0 / 9.0);
        assert_eq!([rouge_l("a b", "A B."), rouge_l("", "")], [1.0, 0.0]);
    }
}
