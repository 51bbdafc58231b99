//! Generates completions for a table's rows with a local model, with progress and resumption.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;

use super::omissions::OmissionCounts;
use crate::engine::Job;
use crate::model::Model;
use crate::model::generate::{
    BatchSettings, Completion, GenerationRequest, SamplingParams, StepProgress,
};
use crate::model::text::prompt::Prompt;
use crate::model::text::rows;
use crate::table::{Row, Table};

/// A row together with its tokenized prompt, which is known to fit the model's context.
pub struct EncodedPrompt {
    pub row: Row,
    pub prompt: Prompt,
    pub tokens: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    /// How many earlier rows have the same tokens. It goes into the seed, so that they get
    /// different samples.
    duplicate_index: usize,
}

impl EncodedPrompt {
    pub fn new(model: &Model, row: Row, prompt: Prompt) -> Result<Self> {
        let tokens = model.tokenizer.encode_prompt(&prompt)?;
        model.check_prompt(&tokens)?;
        let eos_tokens = model.tokenizer.eos_tokens(&prompt).to_vec();
        Ok(Self { row, prompt, tokens, eos_tokens, duplicate_index: 0 })
    }

    /// Returns the request for sample number `sample` of this prompt.
    pub fn request(&self, sampling: SamplingParams, sample: usize) -> GenerationRequest<'_> {
        GenerationRequest {
            prompt: &self.tokens,
            eos_tokens: &self.eos_tokens,
            choices: None,
            sampling,
            sample_index: (self.duplicate_index << 32) | sample,
        }
    }
}

/// Reads and encodes the prompt of every row of `data`, and notes what the model does not see.
pub fn encode_prompts(job: &Job, model: &Model, data: &Table) -> Result<Vec<EncodedPrompt>> {
    let mut times_seen: HashMap<Vec<u32>, usize> = HashMap::new();
    let mut omissions = OmissionCounts::default();
    let prompts = data.collect(|row| {
        let prompt = rows::prompt_from_row(&row)?;
        omissions.add_prompt(&model.tokenizer, &row, &prompt)?;
        let mut encoded = EncodedPrompt::new(model, row, prompt)?;
        let count = times_seen.entry(encoded.tokens.clone()).or_default();
        encoded.duplicate_index = *count;
        *count += 1;
        Ok(encoded)
    })?;
    omissions.report(job, data);
    Ok(prompts)
}

/// The completions for a list of requests, in the same order, and how fast this run generated its
/// share.
pub struct GenerationOutput {
    pub completions: Vec<Completion>,
    /// The rate of new tokens over all steps, including the time spent on prefill.
    pub tokens_per_second: f64,
    /// The rate of new tokens over only the steps that did no prefill.
    pub decode_tokens_per_second: f64,
}

/// Running totals of new tokens and of time: over all steps, and over the steps that only decoded.
#[derive(Default)]
struct ThroughputMeter {
    tokens: usize,
    seconds: f64,
    decode_tokens: usize,
    decode_seconds: f64,
}

impl ThroughputMeter {
    /// Counts a step that ended `elapsed_seconds` after generation began.
    fn record(&mut self, step: &StepProgress, elapsed_seconds: f64) {
        if !step.did_prefill {
            self.decode_tokens += step.new_tokens;
            self.decode_seconds += elapsed_seconds - self.seconds;
        }
        self.tokens += step.new_tokens;
        self.seconds = elapsed_seconds;
    }

    fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }

    fn decode_tokens_per_second(&self) -> f64 {
        self.decode_tokens as f64 / self.decode_seconds
    }
}

/// Generates with a progress bar, and saves each completion as it finishes.
/// A completion that an interrupted run has already saved is not generated again.
pub fn generate_resumable(
    job: &Job,
    model: &Model,
    requests: &[GenerationRequest],
    settings: &BatchSettings,
) -> Result<GenerationOutput> {
    let mut log = job.result_log::<Completion>();
    let pending_indices: Vec<usize> =
        (0..requests.len()).filter(|index| !log.finished.contains_key(index)).collect();
    let start = Instant::now();
    let mut num_done = requests.len() - pending_indices.len();
    if num_done > 0 {
        job.info(&format!("keeping {num_done} of {} samples from before", requests.len()));
    }

    let pending_requests: Vec<GenerationRequest> =
        pending_indices.iter().map(|&index| requests[index]).collect();
    let mut meter = ThroughputMeter::default();
    let generated = model.generate(&pending_requests, settings, &mut |step| {
        meter.record(&step, start.elapsed().as_secs_f64());
        if step.finished.is_empty() {
            return;
        }
        num_done += step.finished.len();
        log.add_all(
            step.finished.iter().map(|&index| (pending_indices[index], &step.completions[index])),
        );
        let rate = format!("{:.0} tokens/s", meter.tokens_per_second());
        job.progress(num_done, requests.len(), "samples", &rate);
    })?;

    // The new completions are in order, and fill the gaps between those of the earlier run.
    let mut generated = generated.into_iter();
    let completions = (0..requests.len())
        .filter_map(|index| log.finished.remove(&index).or_else(|| generated.next()))
        .collect();
    Ok(GenerationOutput {
        completions,
        tokens_per_second: meter.tokens_per_second(),
        decode_tokens_per_second: meter.decode_tokens_per_second(),
    })
}
