//! A row's columns as what a model reads: `prompt` and `completion`, or `messages`, or `text`.

use std::collections::HashMap;
use std::time::Instant;

use crate::model::Model;
use crate::model::generate::{Completion, Request, Sampling, Settings};
use crate::model::tokenizer::{Example, Prompt};
use crate::ops::prelude::*;
use crate::table::Table;
use crate::text::quoted;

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

pub fn answered(prompt: Prompt, completion: &str) -> Example {
    match prompt {
        Prompt::Plain(prompt) => Example::Pair { prompt, completion: completion.to_owned() },
        Prompt::Chat(mut messages) => {
            messages.push(json!({"role": "assistant", "content": completion}));
            Example::Chat { first_counted: messages.len() - 1, messages }
        }
    }
}

pub fn example(row: &Row) -> Result<Example> {
    match first_of(row, &["completion", "messages", "text"])? {
        "completion" if row["completion"].is_array() => {
            let asked = messages(row, "prompt")?;
            Ok(Example::Chat {
                first_counted: asked.len(),
                messages: [asked, messages(row, "completion")?].concat(),
            })
        }
        "completion" => Ok(answered(prompt(row)?, &cell::text(row, "completion")?)),
        "messages" => Ok(Example::Chat { messages: messages(row, "messages")?, first_counted: 0 }),
        _ => Ok(answered(Prompt::Plain(String::new()), &cell::text(row, "text")?)),
    }
}

/// A row that is ready to be continued.
pub struct Question {
    pub row: Row,
    pub prompt: Prompt,
    pub tokens: Vec<u32>,
    pub ends: Vec<u32>,
    /// How many earlier rows have the same tokens.
    repeat: usize,
}

impl Question {
    pub fn new(model: &Model, row: Row, prompt: Prompt) -> Result<Self> {
        let tokens = model.tokenizer.prompt(&prompt)?;
        model.check_prompt(&tokens)?;
        Ok(Self { row, ends: model.tokenizer.ends(&prompt).to_vec(), prompt, tokens, repeat: 0 })
    }

    pub fn request(&self, sampling: Sampling, sample: usize) -> Request<'_> {
        Request {
            prompt: &self.tokens,
            ends: &self.ends,
            sampling,
            sample: self.repeat << 32 | sample,
        }
    }
}

pub fn questions(model: &Model, data: &Table) -> Result<Vec<Question>> {
    let mut seen: HashMap<Vec<u32>, usize> = HashMap::new();
    data.collect(|row| {
        let prompt = prompt(&row)?;
        let question = Question::new(model, row, prompt)?;
        let repeat =
            seen.entry(question.tokens.clone()).and_modify(|count| *count += 1).or_default();
        Ok(Question { repeat: *repeat, ..question })
    })
}

pub struct Generated {
    pub completions: Vec<Completion>,
    /// New tokens a second: in all, and over the passes that read no prompt.
    pub rate: f64,
    pub decoding_rate: f64,
}

/// Generates with a progress bar. A completion that an earlier run finished is not drawn again.
pub fn complete(
    job: &Job,
    model: &Model,
    requests: &[Request],
    settings: &Settings,
) -> Result<Generated> {
    let mut pieces = job.pieces::<Completion>();
    let open = Vec::from_iter((0..requests.len()).filter(|index| !pieces.kept.contains_key(index)));
    let (start, mut done, mut tokens) = (Instant::now(), requests.len() - open.len(), 0);
    if done > 0 {
        job.remark(&format!("keeping {done} of {} samples from before", requests.len()));
    }
    let (mut seconds, mut decoded, mut decoding_seconds) = (0.0, 0, 0.0);
    let wanted = Vec::from_iter(open.iter().map(|&index| requests[index]));
    let drawn = model.generate(&wanted, settings, &mut |pass| {
        let before = std::mem::replace(&mut seconds, start.elapsed().as_secs_f64());
        (done, tokens) = (done + pass.finished.len(), tokens + pass.tokens);
        if !pass.read_prompts {
            decoded += pass.tokens;
            decoding_seconds += seconds - before;
        }
        if !pass.finished.is_empty() {
            pieces.add_all(
                pass.finished.iter().map(|&index| (open[index], &pass.completions[index])),
            );
            let rate = format!("{:.0} tokens/s", tokens as f64 / seconds);
            job.advance(done, requests.len(), "samples", &rate);
        }
    })?;
    let mut drawn = drawn.into_iter();
    let completions =
        (0..requests.len()).filter_map(|index| pieces.kept.remove(&index).or_else(|| drawn.next()));
    let (rate, decoding_rate) = (tokens as f64 / seconds, decoded as f64 / decoding_seconds);
    Ok(Generated { completions: completions.collect(), rate, decoding_rate })
}
