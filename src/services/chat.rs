//! OpenAI's chat completions, as OpenAI, DeepSeek, Ollama, llama.cpp and vLLM speak them.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::endpoint::{Endpoint, Provider};
use super::requests::{RequestContext, Route, post_all};

pub const OPENAI: Provider = Provider {
    name: "openai",
    url: "https://api.openai.com/v1",
    url_env: "OPENAI_BASE_URL",
    key_env: "OPENAI_API_KEY",
};

/// Ollama reads only the first, and OpenAI's reasoning models only the second.
const LIMIT: [&str; 2] = ["max_tokens", "max_completion_tokens"];
const ROUTE: Route =
    Route { path: "/chat/completions", essential: "/choices/0/message", alias: Some(LIMIT) };

#[derive(Serialize, Deserialize)]
pub struct ChatModel {
    pub model: String,
    /// Laid over each request. A null takes a field out.
    pub options: Map<String, Value>,
}

pub struct Request {
    pub messages: Vec<Value>,
    pub max_tokens: usize,
    pub temperature: f64,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    /// Also what keeps two samples of one prompt from being one request.
    pub seed: Option<u32>,
}

pub struct Reply {
    /// It may still hold a trace in `<think>` tags.
    pub content: String,
    pub reasoning: String,
    pub refusal: Option<String>,
    pub finish_reason: Option<String>,
    pub log_prob: Option<f64>,
    pub tokens: usize,
}

impl ChatModel {
    pub fn ask(
        &self,
        endpoint: &Endpoint,
        requests: &[Request],
        access: &RequestContext,
    ) -> Result<Vec<Reply>> {
        let body = |request: &Request| {
            let mut body = Map::from_iter(
                [
                    ("model", json!(self.model)),
                    ("messages", json!(request.messages)),
                    (LIMIT[usize::from(endpoint.is_official)], json!(request.max_tokens)),
                    ("temperature", json!(request.temperature)),
                    ("top_k", json!(request.top_k)),
                    ("top_p", json!(request.top_p)),
                    ("seed", json!(request.seed)),
                ]
                .map(|(name, value)| (name.to_owned(), value)),
            );
            body.extend(self.options.clone());
            body.retain(|_, value| !value.is_null());
            let mut body = Value::from(body);
            body.sort_all_objects();
            body
        };
        let replies =
            post_all(endpoint, &ROUTE, &Vec::from_iter(requests.iter().map(body)), access)?;
        Ok(replies.iter().map(Reply::read).collect())
    }
}

impl Reply {
    fn read(reply: &Value) -> Self {
        let choice = &reply["choices"][0];
        let text =
            |value: &Value| value.as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        let field = |name: &str| text(&choice["message"][name]);
        let parts = choice["message"]["content"].as_array().into_iter().flatten();
        let tokens = choice["logprobs"]["content"].as_array();
        Self {
            content: field("content")
                .unwrap_or_else(|| parts.filter_map(|part| part["text"].as_str()).collect()),
            reasoning: field("reasoning_content").or(field("reasoning")).unwrap_or_default(),
            refusal: field("refusal"),
            finish_reason: text(&choice["finish_reason"]),
            log_prob: tokens.and_then(|all| all.iter().map(|one| one["logprob"].as_f64()).sum()),
            tokens: reply["usage"]["completion_tokens"].as_u64().unwrap_or(0) as usize,
        }
    }
}
