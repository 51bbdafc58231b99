//! Defines the generation settings that local and remote models both take.

use crate::model::generate::SamplingParams;
use crate::random::Seed;

/// How a language model is to generate its responses to a list of prompts.
pub struct GenerationConfig<'a> {
    /// How many responses each prompt gets.
    pub num_samples: usize,
    pub sampling: SamplingParams,
    pub max_new_tokens: usize,
    /// A response ends after any of these strings.
    pub stop: &'a [String],
    pub seed: Seed,
}

impl<'a> GenerationConfig<'a> {
    /// Returns a config for one sample of each prompt, without top-k or top-p.
    pub fn with_temperature(
        temperature: f64,
        max_new_tokens: usize,
        stop: &'a [String],
        seed: Seed,
    ) -> Self {
        let sampling = SamplingParams { temperature, top_k: 0, top_p: 1.0 };
        Self { num_samples: 1, sampling, max_new_tokens, stop, seed }
    }
}
