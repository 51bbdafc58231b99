//! The `chrf` grader: the character n-gram F-score of sacreBLEU's `sentence_chrf`, from 0 to 1.

use std::collections::HashMap;

use anyhow::Result;

use crate::grading::{Grade, Grader, GraderInput, ReferenceColumn};
use crate::table::Row;

const MAX_ORDER: usize = 6;
/// Recall counts this many times as much as precision.
const BETA: f64 = 2.0;

pub struct ChrfGrader<'a> {
    pub reference: ReferenceColumn<'a>,
}

impl Grader for ChrfGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        self.reference.is_given(row)
    }

    fn caveat(&self, row: &Row) -> Option<&'static str> {
        self.reference.blank_caveat(row)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        self.reference.grade_by_similarity(inputs, chrf)
    }
}

fn chrf(text: &str, reference: &str) -> f64 {
    let characters = |text: &str| text.chars().filter(|c| !c.is_whitespace()).collect::<Vec<_>>();
    let text = characters(text);
    let reference = characters(reference);
    // An order counts only if both sides are long enough to have an n-gram of it.
    let orders = MAX_ORDER.min(text.len()).min(reference.len());
    let mut precision = 0.0;
    let mut recall = 0.0;
    for order in 1..=orders {
        let matches = shared_ngrams(&text, &reference, order) as f64;
        precision += matches / text.windows(order).len() as f64;
        recall += matches / reference.windows(order).len() as f64;
    }
    if precision + recall == 0.0 {
        return 0.0;
    }
    precision /= orders as f64;
    recall /= orders as f64;
    (1.0 + BETA * BETA) * precision * recall / (BETA * BETA * precision + recall)
}

fn shared_ngrams(text: &[char], reference: &[char], order: usize) -> usize {
    let mut unmatched: HashMap<&[char], usize> = HashMap::new();
    for ngram in reference.windows(order) {
        *unmatched.entry(ngram).or_default() += 1;
    }
    let mut shared = 0;
    for ngram in text.windows(order) {
        if let Some(count @ 1..) = unmatched.get_mut(ngram) {
            *count -= 1;
            shared += 1;
        }
    }
    shared
}

#[cfg(test)]
mod tests {
    use super::chrf;

    #[test]
    fn spaces_do_not_count_and_recall_counts_more_than_precision() {
        assert_eq!([chrf("a b", "ab"), chrf("x", "y"), chrf("", "y")], [1.0, 0.0, 0.0]);
        assert_eq!([chrf("a", "ab"), chrf("ab", "a")], [2.5 / 4.5, 2.5 / 3.0]);
    }
}
