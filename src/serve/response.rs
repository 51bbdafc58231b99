//! Writes a reply as OpenAI's JSON, whole or in chunks.

use std::time::UNIX_EPOCH;

use serde_json::{Value, json};

use super::reply::{ChoiceDelta, Reply, TokenLogProbs};
use super::request::{ApiRequest, Route, random_number};
use crate::inference::reply_stream::ReplyDelta;
use crate::model::generate::FinishReason;
use crate::model::text::tool_calls::spaced_json;

pub struct ResponseWriter {
    route: Route,
    /// The fields that every chunk repeats.
    head: Value,
    wants_log_probs: bool,
    streams_usage: bool,
    max_tool_calls: usize,
    choices: Vec<ChoiceProgress>,
}

/// What has been written of one choice.
#[derive(Clone, Default)]
struct ChoiceProgress {
    has_started: bool,
    /// The characters in the tokens whose log-probabilities have been written.
    text_offset: usize,
}

pub fn model_json(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "tunegraph"})
}

impl ResponseWriter {
    pub fn new(request: &ApiRequest, model: &str) -> Self {
        let (prefix, object) = match (request.route, request.stream) {
            (Route::Chat, false) => ("chatcmpl", "chat.completion"),
            (Route::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Route::Completions, _) => ("cmpl", "text_completion"),
        };
        let created = UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let id = format!("{prefix}-{:016x}", random_number());
        Self {
            route: request.route,
            head: json!({"id": id, "object": object, "created": created, "model": model}),
            wants_log_probs: request.num_top_tokens.is_some(),
            streams_usage: request.streams_usage,
            max_tool_calls: request.max_tool_calls,
            choices: vec![ChoiceProgress::default(); request.inputs.len() * request.num_samples],
        }
    }

    pub fn chunk(&mut self, delta: ChoiceDelta, reply: &Reply) -> Value {
        let choice = self.choice_json(delta, true);
        self.envelope(vec![choice], reply)
    }

    /// Returns the chunk that follows all choices, if the client asked for it.
    pub fn usage_chunk(&self, reply: &Reply) -> Option<Value> {
        self.streams_usage.then(|| with_usage(self.envelope(vec![], reply), reply))
    }

    pub fn whole(mut self, deltas: Vec<ChoiceDelta>, reply: &Reply) -> Value {
        let mut choices: Vec<ChoiceDelta> = (0..self.choices.len())
            .map(|index| ChoiceDelta { index, ..ChoiceDelta::default() })
            .collect();
        for ChoiceDelta { index, text, log_probs } in deltas {
            let whole = &mut choices[index];
            whole.text.reasoning += &text.reasoning;
            whole.text.content += &text.content;
            whole.text.tool_calls = text.tool_calls;
            whole.text.finish = text.finish;
            whole.log_probs.extend(log_probs);
        }
        let choices = choices.into_iter().map(|choice| self.choice_json(choice, false)).collect();
        with_usage(self.envelope(choices, reply), reply)
    }

    fn envelope(&self, choices: Vec<Value>, reply: &Reply) -> Value {
        let mut json = self.head.clone();
        json["choices"] = choices.into();
        if let Some(details) = &reply.qa_details {
            json["qa"] = details.clone();
        }
        json
    }

    fn choice_json(
        &mut self,
        ChoiceDelta { index, mut text, log_probs }: ChoiceDelta,
        is_chunk: bool,
    ) -> Value {
        text.tool_calls.truncate(self.max_tool_calls);
        let progress = &mut self.choices[index];
        let finish_reason = text.finish.map(|finish| match finish {
            _ if !text.tool_calls.is_empty() => "tool_calls",
            FinishReason::EndOfText => "stop",
            FinishReason::Length => "length",
        });
        let log_probs = self.wants_log_probs.then(|| match self.route {
            Route::Chat => chat_log_probs(&log_probs),
            Route::Completions => completion_log_probs(&log_probs, &mut progress.text_offset),
        });
        let mut choice =
            json!({"index": index, "logprobs": log_probs, "finish_reason": finish_reason});
        if self.route == Route::Completions {
            choice["text"] = text.content.into();
            return choice;
        }
        let mut message = message_json(text, is_chunk);
        if !std::mem::replace(&mut progress.has_started, true) {
            message["role"] = "assistant".into();
        }
        choice[if is_chunk { "delta" } else { "message" }] = message;
        choice
    }
}

fn with_usage(mut json: Value, Reply { prompt_tokens, completion_tokens, .. }: &Reply) -> Value {
    json["usage"] = json!({
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    });
    json
}

fn message_json(
    ReplyDelta { reasoning, content, tool_calls, .. }: ReplyDelta,
    is_chunk: bool,
) -> Value {
    let has_only_calls = content.is_empty() && !tool_calls.is_empty();
    let mut message = json!({"content": (!has_only_calls).then_some(content)});
    if !reasoning.is_empty() {
        message["reasoning_content"] = reasoning.into();
    }
    let calls = tool_calls.iter().enumerate().map(|(index, call)| {
        // Mistral's template takes only ids of nine letters and digits.
        let mut json = json!({
            "id": format!("{:09x}", random_number() >> 28),
            "type": "function",
            "function": {"name": call.name, "arguments": spaced_json(&call.arguments)},
        });
        if is_chunk {
            json["index"] = index.into();
        }
        json
    });
    if !tool_calls.is_empty() {
        message["tool_calls"] = calls.collect();
    }
    message
}

fn chat_log_probs(tokens: &[TokenLogProbs]) -> Value {
    let entry = |token: &str, log_prob: f32| {
        // The bytes of a token that is part of a character are not known here.
        let bytes = (!token.contains(char::REPLACEMENT_CHARACTER)).then_some(token.as_bytes());
        json!({"token": token, "logprob": log_prob, "bytes": bytes})
    };
    let content = tokens.iter().map(|token| {
        let mut json = entry(&token.token, token.log_prob);
        json["top_logprobs"] =
            token.top_tokens.iter().map(|(text, log_prob)| entry(text, *log_prob)).collect();
        json
    });
    json!({"content": Value::from_iter(content), "refusal": null})
}

fn completion_log_probs(tokens: &[TokenLogProbs], text_offset: &mut usize) -> Value {
    let offsets = tokens
        .iter()
        .map(|token| std::mem::replace(text_offset, *text_offset + token.token.chars().count()));
    json!({
        "tokens": Value::from_iter(tokens.iter().map(|token| token.token.as_str())),
        "token_logprobs": Value::from_iter(tokens.iter().map(|token| token.log_prob)),
        "top_logprobs": Value::from_iter(tokens.iter().map(|token| Value::from_iter(token.top_tokens.clone()))),
        "text_offset": Value::from_iter(offsets),
    })
}
