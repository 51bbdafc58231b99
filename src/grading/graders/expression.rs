//! The `expression` grader: the value of a Jinja expression over the row and the completion.

use anyhow::{Context, Result, bail};
use serde_json::Value;

use crate::grading::{Grade, Grader, GraderInput, grade_each};
use crate::table::template::Template;
use crate::text::shorten;

pub struct ExpressionGrader<'a>(pub Template<'a>);

impl Grader for ExpressionGrader<'_> {
    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let value = self.0.finite_value(&input.to_row()).context("the expression `score`")?;
            Ok(match value {
                Value::Null => Grade::default(),
                Value::Bool(correct) => Grade::from_correct(correct),
                Value::Number(score) => Grade { score: score.as_f64(), ..Grade::default() },
                other => bail!(
                    "the expression `score` gave {}, and must give a number, true, false or none",
                    shorten(&other.to_string(), 60)
                ),
            })
        })
    }
}
