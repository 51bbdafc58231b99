//! Reads prompts and training examples from a row's columns: `prompt` and `completion`, `messages`,
//! or `text`.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::messages::{
    is_assistant, read_messages, read_template_kwargs, read_tools, remove_filler_arguments,
};
use super::prompt::{Chat, Prompt, TrainingExample};
use crate::table::{Row, cell};
use crate::text::quoted;

/// Reads a row's prompt. A final assistant's turn is left out, since that is what the model is to
/// write.
pub fn prompt_from_row(row: &Row) -> Result<Prompt> {
    let column = first_present_column(row, &["prompt", "messages", "text"])?;
    if column != "messages" && !row[column].is_array() {
        return Ok(Prompt::Plain(cell::text(row, column)?.into_owned()));
    }
    let mut messages = read_messages(row, column)?;
    messages.pop_if(|last| is_assistant(last));
    Ok(Prompt::Chat(chat_from_row(row, messages)?))
}

/// Reads a row as an example for supervised training. The loss covers the whole of a `text` column.
pub fn example_from_row(row: &Row) -> Result<TrainingExample> {
    match first_present_column(row, &["completion", "messages", "text"])? {
        "completion" => example_from_column(row, "completion"),
        "messages" => {
            let chat = chat_from_row(row, read_messages(row, "messages")?)?;
            Ok(TrainingExample::Chat { chat, num_prompt_messages: 0 })
        }
        _ => Ok(example_from_prompt(Prompt::Plain(String::new()), &cell::text(row, "text")?)),
    }
}

/// Returns whether the row should have a `completion`, and that is null or blank. In a table of
/// mixed layouts, a row of `messages` or `text` alone has a null there too, and does not count.
pub fn has_blank_completion(row: &Row) -> bool {
    let has = |column| cell::optional(row, column).is_some();
    let has_other_layout = !has("completion")
        && !has("completion_error")
        && !has("prompt")
        && (has("messages") || has("text"));
    row.contains_key("completion") && cell::is_blank(row, "completion") && !has_other_layout
}

/// Builds an example whose loss covers only `completion`, as the reply to `prompt`.
pub fn example_from_prompt(prompt: Prompt, completion: &str) -> TrainingExample {
    match prompt {
        Prompt::Plain(prompt) => {
            TrainingExample::Plain { prompt, completion: completion.to_owned() }
        }
        Prompt::Chat(mut chat) => {
            let num_prompt_messages = chat.messages.len();
            chat.messages.push(json!({"role": "assistant", "content": completion}));
            TrainingExample::Chat { chat, num_prompt_messages }
        }
    }
}

/// Builds an example from the row's prompt, with `column` as the reply.
/// If `column` is a list of messages, it may hold either the reply alone or the whole conversation.
pub fn example_from_column(row: &Row, column: &str) -> Result<TrainingExample> {
    if !cell::required(row, column)?.is_array() {
        return Ok(example_from_prompt(prompt_from_row(row)?, &cell::text(row, column)?));
    }
    let reply = read_messages(row, column)?;
    let is_whole_conversation = reply.first().is_some_and(|first| !is_assistant(first));
    let prompt_messages = match row.get("prompt") {
        Some(Value::Array(_)) => read_messages(row, "prompt")?,
        _ if is_whole_conversation => vec![],
        _ => prompt_from_row(row)?.to_chat().messages,
    };
    let num_prompt_messages = prompt_messages.len();
    let messages =
        if reply.starts_with(&prompt_messages) { reply } else { [prompt_messages, reply].concat() };
    Ok(TrainingExample::Chat { chat: chat_from_row(row, messages)?, num_prompt_messages })
}

/// Joins `messages` with the row's `tools` and `chat_template_kwargs`.
pub fn chat_from_row(row: &Row, mut messages: Vec<Value>) -> Result<Chat> {
    let tools = read_tools(row)?;
    remove_filler_arguments(&mut messages, &tools);
    Ok(Chat { messages, tools, template_kwargs: read_template_kwargs(row)? })
}

/// Returns the first of `columns` in which the row has a value.
fn first_present_column(row: &Row, columns: &[&'static str]) -> Result<&'static str> {
    let present = columns.iter().copied().find(|column| cell::optional(row, column).is_some());
    present.with_context(|| {
        format!(
            "it has none of {}, only {}; `data.map` or `data.format` can add one",
            quoted(columns),
            quoted(row.keys().filter(|name| !row[*name].is_null()))
        )
    })
}
