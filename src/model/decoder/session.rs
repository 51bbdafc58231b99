//! Runs the decoder step by step for generation, keeping the KV cache between steps.

use anyhow::Result;

use super::Decoder;
use super::pass::PassContext;
use crate::model::backend::Backend;
use crate::model::backend::sampling::{SampleRequests, SampledToken};
use crate::model::batch::TokenBatch;
use crate::model::network::DecodeSession;

/// A decoder together with the KV cache of one generation.
pub struct CachedDecoder<'a, B: Backend> {
    decoder: &'a Decoder<B>,
    kv_cache: B::KvCache,
}

impl<'a, B: Backend> CachedDecoder<'a, B> {
    pub fn new(decoder: &'a Decoder<B>) -> Self {
        Self { decoder, kv_cache: decoder.new_kv_cache() }
    }

    /// Runs `batch`, which adds its tokens to the cache, and returns the logits of `rows`,
    /// `[rows, V]`.
    fn forward(&mut self, batch: &TokenBatch, rows: &[usize]) -> Result<B::Matrix> {
        let decoder = self.decoder;
        let pass = PassContext::for_inference(&decoder.backend, batch);
        let hidden = decoder.forward_no_grad(&pass, &mut self.kv_cache, &decoder.layers)?;
        let states = decoder.final_states(&pass, &hidden, rows)?;
        decoder.apply_lm_head(&states)
    }
}

impl<B: Backend> DecodeSession for CachedDecoder<'_, B> {
    fn step(
        &mut self,
        batch: &TokenBatch,
        rows: &[usize],
        requests: &SampleRequests,
    ) -> Result<Option<Vec<SampledToken>>> {
        let logits = self.forward(batch, rows)?;
        self.decoder.backend.sample(&logits, requests)
    }

    #[cfg(test)]
    fn logits(&mut self, batch: &TokenBatch, rows: &[usize]) -> Result<candle_core::Tensor> {
        let logits = self.forward(batch, rows)?;
        self.decoder.backend.to_tensor(&logits)
    }
}
