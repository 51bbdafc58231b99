//! Tracks the samples that are being generated, in branches that fork when the samples diverge.

use rand_chacha::ChaCha8Rng;

use super::{BatchSettings, Completion, GenerationRequest, SamplingParams};
use crate::model::batch::KvSlots;

/// Space for a completion's tokens is allocated up front, but never for more than this many.
const MAX_PREALLOCATED_TOKENS: usize = 4096;

/// Samples of one prompt that have drawn the same tokens so far. They share a batch row and a KV
/// slot.
pub struct SampleBranch {
    pub slot: usize,
    /// The newest token, which is not in the KV cache yet and is the decoder's next input.
    pub next_input: u32,
    pub samples: Vec<RunningSample>,
}

/// A request that has been admitted and has not finished.
pub struct RunningSample {
    pub request_index: usize,
    pub rng: ChaCha8Rng,
    pub completion: Completion,
}

impl RunningSample {
    /// Seeds the sample from the content of its request, so that the other requests do not affect
    /// it.
    pub fn new(
        request_index: usize,
        request: &GenerationRequest,
        settings: &BatchSettings,
    ) -> Self {
        let SamplingParams { temperature, top_k, top_p } = request.sampling;
        let prompt_bytes: Vec<u8> =
            request.prompt.iter().flat_map(|token| token.to_le_bytes()).collect();
        let seed = settings
            .seed
            .derive(prompt_bytes)
            .derive(temperature.to_le_bytes())
            .at(top_k)
            .derive(top_p.to_le_bytes());
        let tokens = Vec::with_capacity(settings.max_new_tokens.min(MAX_PREALLOCATED_TOKENS));
        Self {
            request_index,
            rng: seed.at(request.sample_index).rng(),
            completion: Completion { tokens, ..Default::default() },
        }
    }

    fn last_token(&self) -> u32 {
        self.completion.tokens[self.completion.tokens.len() - 1]
    }
}

impl SampleBranch {
    /// Adds the branch's successors to `next_branches`: the branch itself if its samples all drew
    /// the same token, and otherwise one child for each distinct token. A branch without samples
    /// has none.
    pub fn advance(mut self, slots: &mut KvSlots, next_branches: &mut Vec<Self>) {
        if let Some(token) = self.samples.first().map(RunningSample::last_token)
            && self.samples.iter().all(|sample| sample.last_token() == token)
        {
            next_branches.push(Self { next_input: token, ..self });
            return;
        }
        while let Some(token) = self.samples.first().map(RunningSample::last_token) {
            let samples =
                self.samples.extract_if(.., |sample| sample.last_token() == token).collect();
            next_branches.push(Self {
                slot: slots.open(Some(self.slot), slots.is_long_context(self.slot)),
                next_input: token,
                samples,
            });
        }
        slots.release(self.slot);
    }
}
