//! The `countdown` grader, which scores a completion with the exact verifier.

use anyhow::{Context, Result};

use super::Problem;
use super::verifier::{Verdict, VerdictScores, extract_answer};
use crate::grading::{Grade, Grader, GraderInput};
use crate::table::Row;

pub struct CountdownGrader(pub VerdictScores);

impl Grader for CountdownGrader {
    fn check_row(&self, row: &Row) -> Result<()> {
        Problem::from_row(row).context("`grader` is countdown").map(drop)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let grade = |input: &GraderInput| {
            let verdict = Problem::from_row(input.row)?.verify(extract_answer(input.completion));
            Ok(Grade { score: self.0.score_for(verdict), correct: Some(verdict == Verdict::Right) })
        };
        inputs.iter().map(grade).collect()
    }
}
