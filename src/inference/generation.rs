//! Rows as requests to a local model, and generating for them with progress and resumption.

use std::collections::HashMap;
use std::time::Instant;

use crate::engine::Job;
use crate::model::Model;
use crate::model::generate::{BatchSettings, Completion, GenerationRequest, SamplingParams};
use crate::model::text::rows::prompt;
use crate::model::text::tokenizer::Prompt;
use crate::table::Row;
use crate::table::Table;
use anyhow::Result;

/// A row that is ready to be continued.
pub struct EncodedPrompt {
    pub row: Row,
    pub prompt: Prompt,
    pub tokens: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    /// How many earlier rows have the same tokens.
    repeat: usize,
}

impl EncodedPrompt {
    pub fn new(model: &Model, row: Row, prompt: Prompt) -> Result<Self> {
        let tokens = model.tokenizer.encode_prompt(&prompt)?;
        model.check_prompt(&tokens)?;
        Ok(Self {
            row,
            eos_tokens: model.tokenizer.eos_tokens(&prompt).to_vec(),
            prompt,
            tokens,
            repeat: 0,
        })
    }

    pub fn request(&self, sampling: SamplingParams, sample: usize) -> GenerationRequest<'_> {
        GenerationRequest {
            prompt: &self.tokens,
            eos_tokens: &self.eos_tokens,
            sampling,
            sample_index: self.repeat << 32 | sample,
        }
    }
}

pub fn encode_prompts(model: &Model, data: &Table) -> Result<Vec<EncodedPrompt>> {
    let mut seen: HashMap<Vec<u32>, usize> = HashMap::new();
    data.collect(|row| {
        let prompt = prompt(&row)?;
        let question = EncodedPrompt::new(model, row, prompt)?;
        let repeat =
            seen.entry(question.tokens.clone()).and_modify(|count| *count += 1).or_default();
        Ok(EncodedPrompt { repeat: *repeat, ..question })
    })
}

pub struct GenerationOutput {
    pub completions: Vec<Completion>,
    /// New tokens a second: in all, and over the passes that read no prompt.
    pub tokens_per_second: f64,
    pub decode_tokens_per_second: f64,
}

/// Generates with a progress bar. A completion that an earlier run finished is not drawn again.
pub fn generate_resumable(
    job: &Job,
    model: &Model,
    requests: &[GenerationRequest],
    settings: &BatchSettings,
) -> Result<GenerationOutput> {
    let mut pieces = job.result_log::<Completion>();
    let open =
        Vec::from_iter((0..requests.len()).filter(|index| !pieces.finished.contains_key(index)));
    let (start, mut done, mut tokens) = (Instant::now(), requests.len() - open.len(), 0);
    if done > 0 {
        job.info(&format!("keeping {done} of {} samples from before", requests.len()));
    }
    let (mut seconds, mut decoded, mut decoding_seconds) = (0.0, 0, 0.0);
    let wanted = Vec::from_iter(open.iter().map(|&index| requests[index]));
    let drawn = model.generate(&wanted, settings, &mut |pass| {
        let before = std::mem::replace(&mut seconds, start.elapsed().as_secs_f64());
        (done, tokens) = (done + pass.finished.len(), tokens + pass.tokens);
        if !pass.did_prefill {
            decoded += pass.tokens;
            decoding_seconds += seconds - before;
        }
        if !pass.finished.is_empty() {
            pieces.add_all(
                pass.finished.iter().map(|&index| (open[index], &pass.completions[index])),
            );
            let rate = format!("{:.0} tokens/s", tokens as f64 / seconds);
            job.progress(done, requests.len(), "samples", &rate);
        }
    })?;
    let mut drawn = drawn.into_iter();
    let completions = (0..requests.len())
        .filter_map(|index| pieces.finished.remove(&index).or_else(|| drawn.next()));
    let (rate, decoding_rate) = (tokens as f64 / seconds, decoded as f64 / decoding_seconds);
    Ok(GenerationOutput {
        completions: completions.collect(),
        tokens_per_second: rate,
        decode_tokens_per_second: decoding_rate,
    })
}
