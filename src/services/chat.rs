//! A client for OpenAI's two completions APIs, which DeepSeek, Ollama, llama.cpp and vLLM also serve.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::endpoint::{ApiProvider, Endpoint};
use super::requests::{ApiRoute, FieldAlias, RequestContext, post_all};

pub const OPENAI: ApiProvider = ApiProvider {
    name: "openai",
    url: "https://api.openai.com/v1",
    url_env: "OPENAI_BASE_URL",
    key_env: "OPENAI_API_KEY",
};

/// Ollama reads only the first name, and OpenAI's reasoning models read only the second.
const MAX_TOKENS_FIELD: FieldAlias =
    FieldAlias { name: "max_tokens", alias: "max_completion_tokens" };

/// With these reasons, OpenRouter, vLLM and DeepSeek answer 200 for a reply that they did not finish.
const BROKEN_OFF: [&str; 3] = ["error", "abort", "insufficient_system_resource"];

const ROUTE: ApiRoute = ApiRoute {
    path: "/chat/completions",
    required_pointer: "/choices/0/message",
    fault_in: |reply| {
        let reason = reply["choices"][0]["finish_reason"].as_str();
        let reason = reason.filter(|reason| BROKEN_OFF.contains(reason))?;
        Some(format!("the server broke off its reply, with the `finish_reason` `{reason}`"))
    },
    field_alias: Some(MAX_TOKENS_FIELD),
    optional_fields: &[
        ("temperature", "1"),
        ("top_p", "1"),
        ("top_k", "-1"),
        ("min_p", "0"),
        ("seed", ""),
    ],
};

const COMPLETIONS_ROUTE: ApiRoute = ApiRoute {
    path: "/completions",
    required_pointer: "/choices/0/text",
    field_alias: None,
    ..ROUTE
};

/// The route that a model is asked at.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Api {
    #[default]
    Chat,
    Completions,
}

impl Api {
    pub fn is_chat(&self) -> bool {
        *self == Self::Chat
    }
}

/// A model on a chat server, with the options that go into every request to it.
#[derive(Serialize, Deserialize)]
pub struct ChatModel {
    pub model: String,
    /// With `Completions`, a request must have one message, whose content is the prompt.
    #[serde(default, skip_serializing_if = "Api::is_chat")]
    pub api: Api,
    /// Fields that override those of each request. A null removes the field.
    pub options: Map<String, Value>,
}

/// The messages and sampling parameters for one completion.
pub struct ChatRequest {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// vLLM and llama.cpp pass these to the chat template.
    pub template_kwargs: Map<String, Value>,
    pub max_tokens: usize,
    pub temperature: f64,
    /// 0 turns top-k off.
    pub top_k: usize,
    pub top_p: f64,
    /// Identical requests are sent once, so samples of one prompt must differ in their seed.
    pub seed: Option<u32>,
}

/// The first choice in a server's reply.
pub struct ChatReply {
    /// The message's text, which may still hold a reasoning trace in `<think>` tags.
    pub content: String,
    /// The reasoning trace, if the server gave it in a field of its own.
    pub reasoning: String,
    /// The message's `tool_calls`, or null.
    pub tool_calls: Value,
    pub refusal: Option<String>,
    pub finish_reason: Option<String>,
    /// The sum of the tokens' log probabilities, if the server gave all of them.
    pub log_prob: Option<f64>,
    /// The number of generated tokens, or 0 if the server did not say.
    pub completion_tokens: usize,
}

impl ChatModel {
    /// Returns one reply for each request, in order, or why the server gave it none.
    pub fn complete_all(
        &self,
        endpoint: &Endpoint,
        requests: &[ChatRequest],
        context: &RequestContext,
    ) -> Result<Vec<Result<ChatReply, String>>> {
        let bodies: Vec<Value> =
            requests.iter().map(|request| self.request_body(endpoint, request)).collect();
        let route = if self.api.is_chat() { &ROUTE } else { &COMPLETIONS_ROUTE };
        let replies = post_all(endpoint, route, &bodies, context)?;
        Ok(replies.into_iter().map(|reply| Ok(ChatReply::from_json(&reply?))).collect())
    }

    fn request_body(&self, endpoint: &Endpoint, request: &ChatRequest) -> Value {
        let max_tokens_field = if endpoint.is_official && self.api.is_chat() {
            MAX_TOKENS_FIELD.alias
        } else {
            MAX_TOKENS_FIELD.name
        };
        let template_kwargs = Some(&request.template_kwargs).filter(|kwargs| !kwargs.is_empty());
        // Unlike OpenAI, llama.cpp and vLLM apply cuts of their own unless told not to.
        let cut = |value: Value, is_on: bool, off: Value| match (request.temperature > 0.0, is_on) {
            (true, true) => value,
            (true, false) if !endpoint.is_official => off,
            _ => Value::Null,
        };
        let fields = [
            ("model", json!(self.model)),
            match self.api {
                Api::Chat => ("messages", json!(request.messages)),
                Api::Completions => {
                    ("prompt", json!(request.messages.first().map(|message| &message["content"])))
                }
            },
            (max_tokens_field, json!(request.max_tokens)),
            ("temperature", json!(request.temperature)),
            ("top_k", cut(json!(request.top_k), request.top_k > 0, json!(-1))),
            ("top_p", cut(json!(request.top_p), request.top_p < 1.0, json!(1.0))),
            ("min_p", cut(Value::Null, false, json!(0.0))),
            ("seed", json!(request.seed)),
            ("chat_template_kwargs", json!(template_kwargs)),
        ];
        let mut body: Map<String, Value> =
            fields.into_iter().map(|(name, value)| (name.to_owned(), value)).collect();
        body.extend(self.options.clone());
        body.retain(|_, value| !value.is_null());
        // The body's text is part of the reply's cache key, so its order must be fixed.
        let mut body = Value::from(body);
        body.sort_all_objects();
        // The keys of a tool keep their order, since the server writes them into the prompt.
        if !request.tools.is_empty() && !self.options.contains_key("tools") {
            body["tools"] = request.tools.clone().into();
        }
        body
    }
}

impl ChatReply {
    fn from_json(reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let message = &choice["message"];
        // Some servers give the content as a list of parts.
        let content = non_empty_text(&message["content"])
            .or_else(|| non_empty_text(&choice["text"]))
            .unwrap_or_else(|| {
                let parts = message["content"].as_array().into_iter().flatten();
                parts.filter_map(|part| part["text"].as_str()).collect()
            });
        let reasoning = non_empty_text(&message["reasoning_content"])
            .or_else(|| non_empty_text(&message["reasoning"]));
        let log_prob = choice["logprobs"]["content"]
            .as_array()
            .and_then(|tokens| tokens.iter().map(|token| token["logprob"].as_f64()).sum())
            .or_else(|| {
                choice["logprobs"]["token_logprobs"].as_array()?.iter().map(Value::as_f64).sum()
            });
        Self {
            content,
            reasoning: reasoning.unwrap_or_default(),
            tool_calls: message["tool_calls"].clone(),
            refusal: non_empty_text(&message["refusal"]),
            finish_reason: non_empty_text(&choice["finish_reason"]),
            log_prob,
            completion_tokens: reply["usage"]["completion_tokens"].as_u64().unwrap_or(0) as usize,
        }
    }
}

fn non_empty_text(value: &Value) -> Option<String> {
    value.as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}
