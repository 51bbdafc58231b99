//! Generates completions, with continuous batching over a KV cache.
//!
//! Each step is one forward pass, which prefills newly admitted prompts and decodes one token for
//! every running sample. A finished sample makes room for a waiting prompt at the next step.
//! Samples of one prompt share a row of the batch, and a slot of the cache, for as long as they
//! draw the same tokens.
//!
//! `Model::generate` knows all its requests at the start. `LiveBatch` takes them as they come.

mod branch;
mod choices;
mod live;
mod queue;
mod scheduler;
mod stop;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::choices::ChoiceTrie;
pub use self::live::{FinishReason, LiveBatch, LiveRequest, NewToken};
use self::scheduler::BatchScheduler;
pub use self::stop::end_of_first_stop;
use super::Model;
pub use super::backend::sampling::{LogProbAndEntropy, SamplingParams};
use crate::random::Seed;

/// A request for one completion of one prompt.
#[derive(Clone, Copy)]
pub struct GenerationRequest<'a> {
    /// The prompt's tokens, which must pass `Model::check_prompt`.
    pub prompt: &'a [u32],
    /// The completion ends at any of these tokens.
    pub eos_tokens: &'a [u32],
    /// The texts of which the completion must be one. They must fit in `max_new_tokens` and in the
    /// model's context. Either all the requests in one call have choices, or none has.
    pub choices: Option<&'a ChoiceTrie>,
    pub sampling: SamplingParams,
    /// This goes into the seed, so that otherwise equal requests give different samples.
    pub sample_index: usize,
}

/// The settings that all requests in one call of `Model::generate` share.
pub struct BatchSettings<'a> {
    pub seed: Seed,
    pub max_new_tokens: usize,
    /// A completion ends after any of these strings.
    pub stop: &'a [String],
    /// Whether to fill in `Completion::token_stats`. Every temperature must then be above 0, and no
    /// request may have choices.
    pub record_stats: bool,
}

/// What a model generated for one request. Resumable stages store it, so its field names must not
/// change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    /// The generated tokens, including the EOS token if one was sampled.
    pub tokens: Vec<u32>,
    /// The decoded text, which leaves out the EOS token but includes a stop string.
    pub text: String,
    /// The sum of the log-probabilities of `tokens`, at temperature 1 and without top-k or top-p.
    pub log_prob: f64,
    /// Whether generation ended only because it reached `max_new_tokens` or the model's context
    /// length.
    pub cut_off: bool,
    /// There is one entry for each token if `BatchSettings::record_stats` was set, and otherwise
    /// none.
    #[serde(skip)]
    pub token_stats: Vec<LogProbAndEntropy>,
}

/// What one step of generation did.
pub struct StepProgress<'a> {
    /// The indices of the requests that finished in this step.
    pub finished: Vec<usize>,
    /// There is one completion for each request, which is empty until the request finishes.
    pub completions: &'a [Completion],
    /// How many tokens this step generated.
    pub new_tokens: usize,
    /// Whether the step admitted a new prompt, as opposed to only decoding.
    pub did_prefill: bool,
}

impl Model {
    /// Returns one completion for each request, in the same order. Calls `report` after every step.
    pub fn generate(
        &self,
        requests: &[GenerationRequest],
        settings: &BatchSettings,
        report: &mut dyn FnMut(StepProgress),
    ) -> Result<Vec<Completion>> {
        let mut scheduler = BatchScheduler::new(self, requests, settings);
        let mut completions = vec![Completion::default(); requests.len()];
        loop {
            let did_prefill = scheduler.admit_requests();
            if scheduler.is_idle() {
                return Ok(completions);
            }
            let new_tokens = scheduler.decode_next_tokens()?;
            let finished = scheduler.retire_finished_samples(&mut completions)?;
            report(StepProgress { finished, completions: &completions, new_tokens, did_prefill });
        }
    }

    /// Fails if `prompt` is empty, or leaves no room in the context for a new token.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        ensure!(!prompt.is_empty(), "the prompt is empty, so there is nothing to continue");
        let max_length = self.config.max_position_embeddings;
        ensure!(
            prompt.len() < max_length,
            "the prompt has {} tokens, and the model reads at most {max_length}; shorten it",
            prompt.len()
        );
        Ok(())
    }
}
