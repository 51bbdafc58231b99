//! The `countdown` grader, which scores a completion with the exact verifier.

use anyhow::{Context, Result};

use super::Problem;
use super::verifier::{Verdict, VerdictScores, answer};
use crate::grading::{Grade, Grader, GraderInput};
use crate::table::Row;

pub struct CountdownGrader(pub VerdictScores);

impl Grader for CountdownGrader {
    fn check_row(&self, row: &Row) -> Result<()> {
        Problem::of(row).context("`grader` is countdown").map(drop)
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let grade = |input: &GraderInput| {
            let verdict = Problem::of(input.row)?.verdict(answer(input.completion));
            Ok(Grade { score: self.0.of(verdict), correct: Some(verdict == Verdict::Right) })
        };
        inputs.iter().map(grade).collect()
    }
}
