//! Adds the column `tool_calls` to the samples of a model that was offered tools.

use serde_json::Value;

use crate::engine::Job;
use crate::model::text::prompt::Prompt;
use crate::model::text::{thinking, tool_calls};
use crate::table::Row;
use crate::text::counted;

/// Reads the calls out of completions, and counts those that it cannot read.
#[derive(Default)]
pub struct ToolCallReader {
    num_unreadable: usize,
}

impl ToolCallReader {
    /// Adds the calls in the row's `completion`, if `prompt` has tools.
    pub fn add_column(&mut self, row: &mut Row, prompt: &Prompt) {
        let tools = match prompt {
            Prompt::Chat(chat) if !chat.tools.is_empty() => &chat.tools,
            _ => return,
        };
        let answer = row["completion"].as_str().map(|text| thinking::split(text, false).1);
        let calls = answer.and_then(|answer| tool_calls::from_text(answer, tools));
        self.num_unreadable += usize::from(answer.is_some() && calls.is_none());
        let list = calls.map(|calls| calls.iter().map(|call| call.to_json()).collect());
        row.insert("tool_calls".to_owned(), list.unwrap_or(Value::Null));
    }

    pub fn report(&self, job: &Job) {
        if self.num_unreadable > 0 {
            job.note(format!(
                "in {}, a tool call is malformed or cut off, so `tool_calls` is null",
                counted(self.num_unreadable, "sample")
            ));
        }
    }
}
