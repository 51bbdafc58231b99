//! The `tool_call` grader: 1 if the text calls the tools of the reference answer, with its arguments.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::json::canonical;
use crate::grading::{Grade, Grader, GraderInput, grade_each};
use crate::model::text::messages;
use crate::model::text::tool_calls::{self, ToolCall};
use crate::table::{Row, cell};

pub struct ToolCallGrader<'a> {
    pub answer_column: &'a str,
}

impl ToolCallGrader<'_> {
    /// Returns the calls of the reference answer, or `None` if it is null.
    fn expected_calls(&self, row: &Row) -> Result<Option<Vec<String>>> {
        let calls = match cell::required(row, self.answer_column)? {
            Value::Null => return Ok(None),
            // Text that is all JSON is a call even without `arguments`, as it cannot be prose here.
            Value::String(text) => match serde_json::from_str(text) {
                Ok(value @ (Value::Array(_) | Value::Object(_))) => {
                    tool_calls::from_json(&value).map(spell_calls)
                }
                _ => calls_in_text(text, &offered_tools(row)),
            },
            value => tool_calls::from_json(value).map(spell_calls),
        };
        calls.map(Some).with_context(|| {
            format!(
                "`{}` must be a tool call with `name` and `arguments`, or a list of them",
                self.answer_column
            )
        })
    }
}

impl Grader for ToolCallGrader<'_> {
    fn applies_to(&self, row: &Row) -> Result<bool> {
        Ok(self.expected_calls(row)?.is_some())
    }

    fn grade(&self, inputs: &[GraderInput]) -> Result<Vec<Grade>> {
        grade_each(inputs, |input| {
            let calls = calls_in_text(input.extracted, &offered_tools(input.row));
            Ok(Grade::from_correct(calls == self.expected_calls(input.row)?))
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        calls_in_text(text, &[]).map(|calls| calls.concat())
    }

    fn reports_correct(&self) -> bool {
        true
    }
}

/// The tools only refine the types of arguments, so a row without readable ones is still graded.
fn offered_tools(row: &Row) -> Vec<Value> {
    messages::read_tools(row).unwrap_or_default()
}

fn calls_in_text(text: &str, tools: &[Value]) -> Option<Vec<String>> {
    tool_calls::from_text(text, tools).map(spell_calls)
}

/// Spells each call canonically. The calls are sorted, because parallel calls have no order.
fn spell_calls(calls: Vec<ToolCall>) -> Vec<String> {
    let mut calls: Vec<String> =
        calls.into_iter().map(|call| canonical(json!([call.name, call.arguments]))).collect();
    calls.sort();
    calls
}
