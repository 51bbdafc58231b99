//! Gives local models and models on a server one interface for generating responses.

use anyhow::{Context, Result};

use super::generation::{EncodedPrompt, generate_resumable};
use super::generation_config::GenerationConfig;
use super::load;
use super::remote::RemoteModel;
use super::response::Response;
use crate::engine::Job;
use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::generate::BatchSettings;
use crate::model::text::prompt::Prompt;
use crate::services::endpoint::Endpoint;
use crate::table::Row;

/// A model that generates responses, either in this process or on a server.
pub enum LanguageModel {
    Local(Box<Model>),
    Remote(Box<RemoteModel>),
}

impl LanguageModel {
    /// Loads the model that is connected to the stage's `input`.
    pub fn from_input(job: &Job, input: &str) -> Result<Self> {
        Self::load(job, &ModelFiles(job.files(input)?), job.endpoint_of(input))
    }

    /// Loads a remote model if there is an `endpoint`, and otherwise a local one.
    pub fn load(job: &Job, files: &ModelFiles, endpoint: Option<Endpoint>) -> Result<Self> {
        Ok(match endpoint {
            Some(endpoint) => Self::Remote(RemoteModel::read(files, endpoint)?.into()),
            None => Self::Local(load::model_from_files(job, files)?.into()),
        })
    }

    /// Returns `text` as a user's message, or as a line of plain text if the model has no chat
    /// template.
    pub fn user_prompt(&self, text: String) -> Prompt {
        let chat = Prompt::Plain(text.clone()).to_chat();
        match self {
            Self::Local(model) => model.tokenizer.chat_prompt(chat),
            Self::Remote(remote) if remote.takes_plain_text() => Prompt::Plain(text + "\n"),
            Self::Remote(_) => Prompt::Chat(chat),
        }
    }

    /// Returns `config.num_samples` responses to the first prompt, then as many to the second, and
    /// so on.
    pub fn generate(
        &self,
        job: &Job,
        prompts: &[Prompt],
        config: &GenerationConfig,
    ) -> Result<Vec<Response>> {
        match self {
            Self::Local(model) => generate_locally(job, model, prompts, config),
            Self::Remote(remote) => remote.generate(job, prompts, config),
        }
    }
}

fn generate_locally(
    job: &Job,
    model: &Model,
    prompts: &[Prompt],
    config: &GenerationConfig,
) -> Result<Vec<Response>> {
    let mut encoded_prompts = vec![];
    for (prompt, number) in prompts.iter().zip(1..) {
        let encoded = EncodedPrompt::new(model, Row::new(), prompt.clone());
        encoded_prompts.push(encoded.with_context(|| format!("row {number}"))?);
    }
    let mut requests = vec![];
    for prompt in &encoded_prompts {
        requests
            .extend((0..config.num_samples).map(|sample| prompt.request(config.sampling, sample)));
    }
    let GenerationConfig { seed, max_new_tokens, stop, .. } = *config;
    let settings = BatchSettings { seed, max_new_tokens, stop, record_stats: false };
    let completions = generate_resumable(job, model, &requests, &settings)?.completions;

    let mut responses = Vec::with_capacity(completions.len());
    for (request, completion) in requests.iter().zip(completions) {
        let starts_in_thinking = model.tokenizer.ends_in_thinking(request.prompt)?;
        responses.push(Response {
            log_prob: Some(completion.log_prob),
            num_tokens: completion.tokens.len(),
            ..Response::new(&completion.text, starts_in_thinking, completion.cut_off)
        });
    }
    Ok(responses)
}
