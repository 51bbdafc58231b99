//! Continuously batched generation over a key and value cache.
//!
//! Samples of one prompt are a single branch, and a single row of the batch, for as long as they
//! draw the same tokens. A finished branch makes room for the next prompt at once.

mod queue;
mod stop;

use anyhow::{Context, Result, ensure};
use rand::Rng;
use rand_chacha::ChaCha8Rng;
use serde::{Deserialize, Serialize};

use self::queue::Queue;
use self::stop::StopTexts;
pub use self::stop::end_of_first_stop;
use super::Model;
pub use super::backend::sampling::{
    Candidates, LogNormalizers, SampleRequest, SampleRequests, SampledToken, SamplingParams,
    TokenStats,
};
use super::batch::{Batch, KvSlots};
use crate::random::Seed;

/// Each sample may come to need a row of logits, so a step has at most this many times the usual rows.
const MOST_BRANCHING: usize = 8;

#[derive(Clone, Copy)]
pub struct GenerationRequest<'a> {
    /// Not empty.
    pub prompt: &'a [u32],
    /// The tokens that end its completion.
    pub eos_tokens: &'a [u32],
    pub sampling: SamplingParams,
    /// Which of this prompt's samples it is.
    pub sample_index: usize,
}

pub struct BatchSettings<'a> {
    pub seed: Seed,
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    /// Whether to fill in `Completion::draws`. The temperatures must then be above 0.
    pub record_stats: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Completion {
    /// With the end token, if one was drawn.
    pub tokens: Vec<u32>,
    /// Without the end token, and with the stop text.
    pub text: String,
    /// Of all its tokens, at temperature 1 and with no top-k or top-p.
    pub log_prob: f64,
    /// Whether it ran into the limit on tokens.
    pub cut_off: bool,
    #[serde(skip)]
    pub token_stats: Vec<TokenStats>,
}

/// What one pass through the decoder did.
#[derive(Default)]
pub struct StepProgress<'a> {
    /// The requests that it finished, and all completions so far.
    pub finished: Vec<usize>,
    pub completions: &'a [Completion],
    pub tokens: usize,
    pub did_prefill: bool,
}

/// Samples that have drawn the same tokens so far.
struct Branch {
    slot: usize,
    /// The token that the decoder reads next.
    unread: u32,
    samples: Vec<Sample>,
}

struct Sample {
    request: usize,
    rng: ChaCha8Rng,
    completion: Completion,
}

impl Sample {
    fn new(index: usize, request: &GenerationRequest, settings: &BatchSettings) -> Self {
        let SamplingParams { temperature, top_k, top_p } = request.sampling;
        let prompt: Vec<u8> = request.prompt.iter().flat_map(|token| token.to_le_bytes()).collect();
        let seed = settings
            .seed
            .derive(prompt)
            .derive(temperature.to_le_bytes())
            .at(top_k)
            .derive(top_p.to_le_bytes());
        let tokens = Vec::with_capacity(settings.max_new_tokens.min(4096));
        Self {
            request: index,
            rng: seed.at(request.sample_index).rng(),
            completion: Completion { tokens, ..Default::default() },
        }
    }

    fn last(&self) -> u32 {
        self.completion.tokens[self.completion.tokens.len() - 1]
    }
}

impl Branch {
    /// Moves on to the token that was drawn, or to a branch for each if the samples have parted.
    fn advance(mut self, slots: &mut KvSlots, next: &mut Vec<Self>) {
        if let Some(unread) = self.samples.first().map(Sample::last)
            && self.samples.iter().all(|sample| sample.last() == unread)
        {
            return next.push(Self { unread, ..self });
        }
        while let Some(unread) = self.samples.first().map(Sample::last) {
            let samples = self.samples.extract_if(.., |sample| sample.last() == unread).collect();
            next.push(Self { slot: slots.open(Some(self.slot)), unread, samples });
        }
        slots.release(self.slot);
    }
}

impl Model {
    /// One completion for each request.
    pub fn generate(
        &self,
        requests: &[GenerationRequest],
        settings: &BatchSettings,
        report: &mut dyn FnMut(StepProgress),
    ) -> Result<Vec<Completion>> {
        let limits = self.network.limits();
        let room = |request: &GenerationRequest| {
            settings.max_new_tokens.min(self.config.max_position_embeddings - request.prompt.len())
        };
        let heads = &self.config.attention;
        let most_tokens = limits.max_kv_cache_bytes
            / (2 * size_of::<f32>() * self.config.num_layers * heads.num_kv_heads * heads.head_dim)
                .max(1);
        // Every sample may come to need a whole context of its own.
        let claim = |request: usize| requests[request].prompt.len() + room(&requests[request]);

        let mut queue = Queue::new(requests, limits.max_sequences);
        let mut stops = StopTexts::new(&self.tokenizer, settings.stop);
        let mut session = self.network.decode_session();
        let (mut batch, mut slots, mut rows) = (Batch::default(), KvSlots::default(), vec![]);
        let (mut branches, mut next): (Vec<Branch>, Vec<Branch>) = (vec![], vec![]);
        let mut completions = vec![Completion::default(); requests.len()];
        let (mut claimed, mut live, mut each) = (0, 0, vec![]);
        loop {
            batch.clear();
            let mut progress = StepProgress::default();
            while let Some(group) = queue.peek() {
                let needed = claimed + group.len() * claim(group[0]);
                let full = branches.len() >= limits.max_sequences
                    || batch.tokens.len() >= limits.max_tokens
                    || needed > most_tokens
                    || live + group.len() > MOST_BRANCHING * limits.max_sequences;
                if full && !branches.is_empty() {
                    break;
                }
                (claimed, live) = (needed, live + group.len());
                progress.did_prefill = true;
                let prompt = requests[group[0]].prompt;
                let samples = group
                    .iter()
                    .map(|&index| Sample::new(index, &requests[index], settings))
                    .collect();
                let slot = queue.start(&mut batch, &mut slots);
                branches.push(Branch { slot, unread: prompt[prompt.len() - 1], samples });
            }
            if branches.is_empty() {
                return Ok(completions);
            }

            rows.clear();
            rows.extend(
                branches
                    .iter()
                    .map(|branch| batch.push(&mut slots, branch.slot, &[branch.unread]).start),
            );
            each.clear();
            for (row, branch) in branches.iter_mut().enumerate() {
                each.extend(branch.samples.iter_mut().map(|sample| SampleRequest {
                    row,
                    sampling: requests[sample.request].sampling,
                    uniform: sample.rng.random(),
                }));
            }
            let asks = SampleRequests {
                requests: &each,
                vocab_size: self.tokenizer.vocab_size(),
                record_stats: settings.record_stats,
            };
            let drawn = session.step(&batch, &rows, &asks)?.context("the model's logits are not numbers: its weights are damaged, or its training diverged")?;
            for (Sample { completion, .. }, drawn) in
                branches.iter_mut().flat_map(|branch| &mut branch.samples).zip(drawn)
            {
                completion.tokens.push(drawn.token);
                completion.log_prob += f64::from(drawn.log_prob);
                completion.token_stats.extend(drawn.stats);
            }

            for mut branch in branches.drain(..) {
                progress.tokens += branch.samples.len();
                for index in (0..branch.samples.len()).rev() {
                    let Sample { request, completion, .. } = &mut branch.samples[index];
                    if self.finish(
                        completion,
                        &requests[*request],
                        room(&requests[*request]),
                        &mut stops,
                    )? {
                        let sample = branch.samples.remove(index);
                        claimed -= claim(sample.request);
                        completions[sample.request] = sample.completion;
                        progress.finished.push(sample.request);
                        live -= 1;
                    }
                }
                branch.advance(&mut slots, &mut next);
            }
            std::mem::swap(&mut branches, &mut next);
            report(StepProgress { completions: &completions, ..progress });
        }
    }

    /// Whether the completion is over. If so, fills in its text.
    fn finish(
        &self,
        completion: &mut Completion,
        request: &GenerationRequest,
        room: usize,
        stops: &mut StopTexts,
    ) -> Result<bool> {
        let tokens = &completion.tokens;
        let ended = tokens.last().is_some_and(|last| request.eos_tokens.contains(last));
        let stopped = ended || stops.reached(tokens)?;
        if !stopped && tokens.len() < room {
            return Ok(false);
        }
        completion.text = self.tokenizer.decode(&tokens[..tokens.len() - usize::from(ended)])?;
        if let Some(end) = end_of_first_stop(stops.texts, &completion.text) {
            completion.text.truncate(end);
        }
        completion.cut_off = !stopped;
        Ok(true)
    }

    /// Fails unless generation can go on from `prompt`.
    pub fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        ensure!(!prompt.is_empty(), "the prompt is empty, so there is nothing to continue");
        let most = self.config.max_position_embeddings;
        ensure!(
            prompt.len() < most,
            "the prompt has {} tokens, and the model reads at most {most}; shorten it",
            prompt.len()
        );
        Ok(())
    }
}
