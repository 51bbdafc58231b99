//! The `exact` grader: 1 if the completion equals a reference answer once both are normalised.

use anyhow::Result;

use crate::grading::normalize::normalized_words;
use crate::grading::{Grade, Grader, GraderInput, grade_by_similarity, reference_answers};
use crate::table::Row;

pub struct ExactGrader;

impl Grader for ExactGrader {
    fn check_row(&self, row: &Row) -> Result<()> {
        reference_answers(row).map(drop)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_by_similarity(inputs, exact)
    }
}

fn exact(answer: &str, reference: &str) -> f64 {
    f64::from(normalized_words(answer) == normalized_words(reference))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn case_articles_and_punctuation_do_not_count() {
        assert_eq!(exact("The  Eiffel Tower.", "eiffel tower"), 1.0);
        assert_eq!(exact("Eiffel", "eiffel tower"), 0.0);
        assert_eq!([exact("", "A"), exact("a.", "A")], [0.0, 1.0]);
    }
}
