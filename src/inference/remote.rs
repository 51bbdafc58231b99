//! A model on a server, as stages pass it on and use it.

use std::collections::HashMap;
use std::path::Path;

use crate::engine::{Job, ParamChecker};
use crate::inference::language_model::{GenerationConfig, Response};
use crate::model::files::ModelFiles;
use crate::model::generate::end_of_first_stop;
use crate::model::text::rows::messages_of;
use crate::model::text::tokenizer::Prompt;
use crate::services::chat::{ChatModel, Reply, Request};
use crate::services::endpoint::{Connection, Endpoint, Provider};
use crate::text::shorten;
use anyhow::Result;
use serde_json::json;

const DESCRIPTION: &str = "remote.json";

pub struct RemoteModel {
    model: ChatModel,
    endpoint: Endpoint,
}

pub fn check_connection(connection: &Connection, provider: &Provider, checker: &mut ParamChecker) {
    if let Err(wrong) = connection.endpoint(provider) {
        checker.fail(wrong.parameter, wrong.message, wrong.hint);
    }
}

impl RemoteModel {
    /// Only what may count in a key is written: the address stays with the stage.
    pub fn write(model: &ChatModel, endpoint: &Endpoint, folder: &Path) -> Result<()> {
        let mut description = json!(model);
        description["service"] = endpoint.id.as_str().into();
        description.sort_all_objects();
        Ok(fs_err::write(folder.join(DESCRIPTION), format!("{description:#}\n"))?)
    }

    pub fn read(files: &ModelFiles, endpoint: Endpoint) -> Result<Self> {
        Ok(Self { model: serde_json::from_value(files.json(DESCRIPTION)?)?, endpoint })
    }

    pub fn generate(
        &self,
        job: &Job,
        prompts: &[Prompt],
        speech: &GenerationConfig,
    ) -> Result<Vec<Response>> {
        let (sampling, mut drawn, mut requests) = (speech.sampling, HashMap::new(), vec![]);
        let is_random = sampling.temperature > 0.0;
        for messages in prompts.iter().map(messages_of) {
            let seed = speech.seed.derive(json!(messages).to_string());
            let repeat = *drawn.entry(seed).and_modify(|count| *count += 1).or_insert(0);
            requests.extend((0..speech.samples).map(|sample| Request {
                messages: messages.clone(),
                max_tokens: speech.max_new_tokens,
                temperature: sampling.temperature,
                top_k: Some(sampling.top_k).filter(|&count| is_random && count > 0),
                top_p: Some(sampling.top_p).filter(|&share| is_random && share < 1.0),
                // 31 bits suit every server.
                seed: is_random.then(|| (seed.at(repeat).at(sample).bits() >> 33) as u32),
            }));
        }
        let replies = self.model.ask(&self.endpoint, &requests, &job.request_context())?;
        Ok(replies.into_iter().map(|reply| heard(reply, speech.stop)).collect())
    }
}

/// Stop texts are looked for here. A server would drop them, and would also stop inside a trace.
fn heard(reply: Reply, stop: &[String]) -> Response {
    let reason = reply.finish_reason.as_deref();
    let mut said = Response::new(&reply.content, false, reason == Some("length"));
    if let Ok(text) = &mut said.text
        && let Some(end) = end_of_first_stop(stop, text)
    {
        text.truncate(end);
        said.cut_off = false;
    }
    if let Some(refusal) = &reply.refusal {
        said.text = Err(format!("the model refused: {}", shorten(refusal, 200)));
    } else if reason == Some("content_filter") {
        said.text = Err("the server's content filter withheld the reply".to_owned());
    }
    if !reply.reasoning.trim().is_empty() {
        said.trace = reply.reasoning.trim().to_owned();
    }
    Response { log_prob: reply.log_prob, tokens: reply.tokens, ..said }
}
