//! The `command` grader: the score that the user's own program gives.

use std::cell::RefCell;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::grading::{Grade, Grader, GraderInput};
use crate::program::RunningProgram;
use crate::text::shorten;

pub struct CommandGrader(RefCell<RunningProgram>);

impl CommandGrader {
    pub fn new(program: RunningProgram) -> Self {
        Self(RefCell::new(program))
    }
}

impl Grader for CommandGrader {
    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        let mut program = self.0.borrow_mut();
        let rows: Vec<_> = inputs.iter().map(|input| input.to_row()).collect();
        let replies = program.ask(&rows)?;
        let grades = replies.iter().zip(inputs).map(|(reply, input)| {
            let wrong_shape = || {
                program.error(format!(
                    "it answered {}, and a grader must answer with a number, true, false, null, or a map that has one of those as `score`",
                    shorten(&reply.to_string(), 80)
                ))
            };
            parse_reply(reply).ok_or_else(wrong_shape).with_context(|| input.location.to_owned())
        });
        grades.collect()
    }

    fn finish(&self) -> Result<()> {
        self.0.borrow_mut().finish()
    }
}

/// Reads a score, or a map of details. A map with no `score` must hold only scores, which are added up.
fn parse_reply(reply: &Value) -> Option<Grade> {
    let Value::Object(map) = reply else { return parse_score(reply) };
    let mut details = map.clone();
    let correct = details
        .shift_remove("correct")
        .map_or(Some(None), |correct| correct.as_bool().map(Some))?;
    let grade = match (details.shift_remove("score"), correct) {
        (Some(score), _) => parse_score(&score)?,
        (None, Some(correct)) => Grade::from_correct(correct),
        (None, None) if details.is_empty() => return None,
        (None, None) => {
            let parts: Vec<Grade> = details.values().map(parse_score).collect::<Option<_>>()?;
            let score = parts.iter().filter_map(|part| part.score).reduce(|sum, score| sum + score);
            Grade { score, ..Grade::default() }
        }
    };
    Some(Grade { correct: correct.or(grade.correct), details, ..grade })
}

fn parse_score(value: &Value) -> Option<Grade> {
    match value {
        Value::Null => Some(Grade::default()),
        Value::Bool(correct) => Some(Grade::from_correct(*correct)),
        other => other.as_f64().map(Grade::from_score),
    }
}
