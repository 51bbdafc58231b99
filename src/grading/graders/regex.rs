//! The `regex` grader: 1 if a pattern is found in the text.

use anyhow::{Context, Result};
use fancy_regex::Regex;

use crate::grading::{Grade, Grader, GraderInput, grade_each};

pub struct RegexGrader(pub Regex);

impl Grader for RegexGrader {
    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let is_found = self.0.is_match(input.extracted);
            Ok(Grade::from_correct(is_found.context("`pattern` backtracks too much; simplify it")?))
        })
    }

    fn reports_correct(&self) -> bool {
        true
    }
}
