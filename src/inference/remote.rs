//! Generates responses with a model on a chat server, and stores its description for later stages.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::generation_config::GenerationConfig;
use super::response::Response;
use crate::engine::{Job, ParamChecker};
use crate::model::files::ModelFiles;
use crate::model::generate::end_of_first_stop;
use crate::model::text::prompt::Prompt;
use crate::model::text::tool_calls;
use crate::random::Seed;
use crate::services::chat::{ChatModel, ChatReply, ChatRequest};
use crate::services::endpoint::{ApiProvider, ConnectionConfig, Endpoint};
use crate::text::shorten;

const DESCRIPTION_FILE: &str = "remote.json";
/// Raise this when requests are built or replies are read differently. It is the version of
/// `model.remote` and part of its output, so every stage that uses a remote model then reruns.
pub const REQUEST_VERSION: u32 = 2;

/// A chat model together with the server that it is reached at.
pub struct RemoteModel {
    model: ChatModel,
    endpoint: Endpoint,
}

/// Reports connection parameters that do not make a valid endpoint. It sends no request.
pub fn check_connection(
    connection: &ConnectionConfig,
    provider: &ApiProvider,
    checker: &mut ParamChecker,
) {
    if let Err(error) = connection.resolve_endpoint(provider) {
        checker.fail(error.parameter, error.message, error.hint);
    }
}

impl RemoteModel {
    /// Writes the model's description to `folder`. The file is hashed into the cache keys of later
    /// stages, so it leaves out the server's address, which stays in the stage's parameters.
    pub fn write(model: &ChatModel, endpoint: &Endpoint, folder: &Path) -> Result<()> {
        let mut description = json!(model);
        description["service"] = endpoint.id.as_str().into();
        description["version"] = REQUEST_VERSION.into();
        description.sort_all_objects();
        Ok(fs_err::write(folder.join(DESCRIPTION_FILE), format!("{description:#}\n"))?)
    }

    pub fn read(files: &ModelFiles, endpoint: Endpoint) -> Result<Self> {
        Ok(Self { model: serde_json::from_value(files.json(DESCRIPTION_FILE)?)?, endpoint })
    }

    pub fn takes_plain_text(&self) -> bool {
        !self.model.api.is_chat()
    }

    /// Sends one request for each sample of each prompt, and returns the responses in that order.
    pub fn generate(
        &self,
        job: &Job,
        prompts: &[Prompt],
        config: &GenerationConfig,
    ) -> Result<Vec<Response>> {
        ensure!(
            !self.takes_plain_text()
                || prompts.iter().all(|prompt| matches!(prompt, Prompt::Plain(_))),
            "with `api: completions`, a model reads only plain text; give each row a `prompt`, or use `api: chat`"
        );
        let requests = build_requests(prompts, config);
        let replies = self.model.complete_all(&self.endpoint, &requests, &job.request_context())?;
        let responses = replies.into_iter().map(|reply| match reply {
            Ok(reply) => to_response(reply, config.stop),
            Err(reason) => Response { text: Err(reason), ..Response::new("", false, false) },
        });
        Ok(responses.collect())
    }
}

/// Seeds each request from its messages, the number of equal prompts before it, and its sample
/// number.
fn build_requests(prompts: &[Prompt], config: &GenerationConfig) -> Vec<ChatRequest> {
    let sampling = config.sampling;
    let is_random = sampling.temperature > 0.0;
    let mut times_seen: HashMap<Seed, usize> = HashMap::new();
    let mut requests = vec![];
    for chat in prompts.iter().map(Prompt::to_chat) {
        let prompt_seed = config.seed.derive(json!(chat).to_string());
        let messages = to_api_messages(chat.messages);
        let count = times_seen.entry(prompt_seed).or_default();
        let seed = prompt_seed.at(*count);
        *count += 1;
        requests.extend((0..config.num_samples).map(|sample| ChatRequest {
            messages: messages.clone(),
            tools: chat.tools.clone(),
            template_kwargs: chat.template_kwargs.clone(),
            max_tokens: config.max_new_tokens,
            temperature: sampling.temperature,
            top_k: sampling.top_k,
            top_p: sampling.top_p,
            // Every server accepts a seed of 31 bits.
            seed: is_random.then(|| (seed.at(sample).to_u64() >> 33) as u32),
        }));
    }
    requests
}

/// Returns messages as OpenAI's API takes them, which knows no `weight`.
fn to_api_messages(mut messages: Vec<Value>) -> Vec<Value> {
    tool_calls::stringify_arguments(&mut messages);
    for message in messages.iter_mut().filter_map(Value::as_object_mut) {
        message.shift_remove("weight");
    }
    messages
}

/// Converts a server's reply, with any tool calls written into its text as a local model would.
/// The answer is cut after the first of the `stop` strings. The server is not given those, because
/// it would drop them from the text and would also stop inside a trace.
fn to_response(reply: ChatReply, stop: &[String]) -> Response {
    let finish_reason = reply.finish_reason.as_deref();
    let calls = tool_calls::from_json(&reply.tool_calls).unwrap_or_default();
    let content = tool_calls::to_text(&reply.content, &calls);
    let mut response = Response::new(&content, false, finish_reason == Some("length"));
    if let Ok(text) = &mut response.text
        && let Some(end) = end_of_first_stop(stop, text)
    {
        text.truncate(end);
        response.cut_off = false;
    }
    if let Some(refusal) = &reply.refusal {
        response.text = Err(format!("the model refused: {}", shorten(refusal, 200)));
    } else if finish_reason == Some("content_filter") {
        response.text = Err("the server's content filter withheld the reply".to_owned());
    }
    if !reply.reasoning.trim().is_empty() {
        response.trace = reply.reasoning.trim().to_owned();
    }
    Response { log_prob: reply.log_prob, num_tokens: reply.completion_tokens, ..response }
}
