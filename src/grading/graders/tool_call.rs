//! The `tool_call` grader: 1 if the text calls the tools of the reference answer, with its arguments.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::json::{canonical, parsed};
use crate::grading::{Grade, Grader, GraderInput, grade_each};
use crate::table::{Row, cell};

pub struct ToolCallGrader<'a> {
    pub answer_column: &'a str,
}

impl ToolCallGrader<'_> {
    /// Returns the calls of the reference answer, or `None` if it is null.
    fn expected_calls(&self, row: &Row) -> Result<Option<Vec<String>>> {
        let calls = match cell::required(row, self.answer_column)? {
            Value::Null => return Ok(None),
            Value::String(text) => calls_in_text(text),
            value => calls_in_value(value),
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
            let calls = calls_in_text(input.extracted);
            Ok(Grade::from_correct(calls == self.expected_calls(input.row)?))
        })
    }

    fn canonical_answer(&self, text: &str) -> Option<String> {
        calls_in_text(text).map(|calls| calls.concat())
    }

    fn reports_correct(&self) -> bool {
        true
    }
}

/// Reads Qwen's `<tool_call>` blocks, or a text that is all JSON, as Llama 3 writes it.
/// Prose makes no calls. A call that cannot be read gives `None`.
fn calls_in_text(text: &str) -> Option<Vec<String>> {
    let bare = text.trim().trim_start_matches("<|python_tag|>").trim_start();
    if bare.starts_with(['{', '[']) {
        return calls_in_value(&serde_json::from_str(bare).ok()?);
    }
    let blocks = text.split("<tool_call>").skip(1);
    let calls = blocks.map(|block| serde_json::from_str(block.split_once("</tool_call>")?.0).ok());
    calls_in_value(&Value::Array(calls.collect::<Option<_>>()?))
}

/// Spells each call canonically. The calls are sorted, because parallel calls have no order.
fn calls_in_value(value: &Value) -> Option<Vec<String>> {
    let spell = |call: &Value| {
        // OpenAI nests a call under `function`, and gives its arguments as a JSON string.
        let call = call.get("function").unwrap_or(call);
        let arguments = call.get("arguments").or(call.get("parameters")).map_or(json!({}), parsed);
        Some(canonical(json!([call["name"].as_str()?, arguments])))
    };
    let calls = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    let mut calls: Vec<String> = calls.iter().map(spell).collect::<Option<_>>()?;
    calls.sort();
    Some(calls)
}
