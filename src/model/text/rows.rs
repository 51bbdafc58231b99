//! A row's columns as what a model reads: `prompt` and `completion`, or `messages`, or `text`.

use crate::model::text::tokenizer::{Prompt, TrainingExample};
use crate::table::{Row, cell};
use crate::text::quoted;
use anyhow::{Context, Result};
use serde_json::{Value, json};

fn messages(row: &Row, column: &str) -> Result<Vec<Value>> {
    let checked = |message: &Value| -> Result<Value> {
        let message = message.as_object().context("it must be a map with `role` and `content`")?;
        cell::text(message, "role")?;
        Ok(cell::with(message, json!({"content": cell::text(message, "content")?}))?.into())
    };
    let numbered = cell::list(row, column)?.iter().zip(1..);
    numbered
        .map(|(message, number)| {
            checked(message).with_context(|| format!("message {number} of `{column}`"))
        })
        .collect()
}

fn first_of(row: &Row, columns: &[&'static str]) -> Result<&'static str> {
    columns.iter().copied().find(|column| cell::optional(row, column).is_some()).with_context(
        || {
            format!(
                "it has none of {}, only {}; `data.map` or `data.format` can add one",
                quoted(columns),
                quoted(row.keys().filter(|name| !row[*name].is_null()))
            )
        },
    )
}

/// A last turn of the assistant's is left out, since that is what the model is to write.
pub fn prompt(row: &Row) -> Result<Prompt> {
    let column = first_of(row, &["prompt", "messages", "text"])?;
    if column != "messages" && !row[column].is_array() {
        return Ok(Prompt::Plain(cell::text(row, column)?.into_owned()));
    }
    let mut messages = messages(row, column)?;
    messages.pop_if(|last| last["role"] == "assistant");
    Ok(Prompt::Chat(messages))
}

/// A server takes only messages, so plain text goes to it as the user's.
pub fn messages_of(prompt: &Prompt) -> Vec<Value> {
    match prompt {
        Prompt::Plain(text) => vec![json!({"role": "user", "content": text})],
        Prompt::Chat(messages) => messages.clone(),
    }
}

pub fn example_from_prompt(prompt: Prompt, completion: &str) -> TrainingExample {
    match prompt {
        Prompt::Plain(prompt) => {
            TrainingExample::Pair { prompt, completion: completion.to_owned() }
        }
        Prompt::Chat(mut messages) => {
            messages.push(json!({"role": "assistant", "content": completion}));
            TrainingExample::Chat { first_counted: messages.len() - 1, messages }
        }
    }
}

/// The prompt with `column` as its reply. A list of messages there may be the whole conversation, prompt and all.
pub fn example_from_column(row: &Row, column: &str) -> Result<TrainingExample> {
    if !cell::any(row, column)?.is_array() {
        return Ok(example_from_prompt(prompt(row)?, &cell::text(row, column)?));
    }
    let reply = messages(row, column)?;
    let opens = reply.first().is_some_and(|first| first["role"] != "assistant");
    let asked = match row.get("prompt") {
        Some(Value::Array(_)) => messages(row, "prompt")?,
        _ if opens => vec![],
        _ => messages_of(&prompt(row)?),
    };
    let before = if reply.starts_with(&asked) { &[] } else { &asked[..] };
    Ok(TrainingExample::Chat { first_counted: asked.len(), messages: [before, &reply].concat() })
}

pub fn example(row: &Row) -> Result<TrainingExample> {
    match first_of(row, &["completion", "messages", "text"])? {
        "completion" => example_from_column(row, "completion"),
        "messages" => {
            Ok(TrainingExample::Chat { messages: messages(row, "messages")?, first_counted: 0 })
        }
        _ => Ok(example_from_prompt(Prompt::Plain(String::new()), &cell::text(row, "text")?)),
    }
}
