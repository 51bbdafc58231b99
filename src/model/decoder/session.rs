//! Runs the decoder batch by batch for generation and likelihoods, keeping the KV cache in between.

use anyhow::{Context, Result};

use super::Decoder;
use crate::model::backend::sampling::{SampleRequest, SampleRequests, SampledToken};
use crate::model::backend::{Backend, KvCache};
use crate::model::batch::{RowToken, TokenBatch};
use crate::model::network::{DecodeSession, LogitsVisitor};

/// A decoder together with the KV cache of one session.
pub struct CachedDecoder<'a, B: Backend> {
    decoder: &'a Decoder<B>,
    kv_cache: B::KvCache,
}

impl<'a, B: Backend> CachedDecoder<'a, B> {
    pub fn new(decoder: &'a Decoder<B>) -> Self {
        Self { decoder, kv_cache: decoder.new_kv_cache() }
    }
}

impl<B: Backend> DecodeSession for CachedDecoder<'_, B> {
    fn step(
        &mut self,
        batch: &TokenBatch,
        rows: &[usize],
        requests: &SampleRequests,
        mut visit_logits: Option<LogitsVisitor>,
    ) -> Result<Option<Vec<SampledToken>>> {
        let decoder = self.decoder;
        let pass = decoder.start_pass(batch)?;
        let hidden = decoder.forward_no_grad(&pass, &mut self.kv_cache, &decoder.layers)?;

        let mut sampled = Vec::with_capacity(requests.requests.len());
        let mut first_row = 0;
        for chunk in decoder.split_into_chunks(rows) {
            let logits = decoder.apply_lm_head(&decoder.final_states(&pass, &hidden, chunk)?)?;
            if let Some(visit) = &mut visit_logits {
                decoder.backend.read_rows(&logits, &mut |values, stride| {
                    for row in 0..chunk.len() {
                        visit(
                            first_row + row,
                            &values[row * stride..][..decoder.config.vocab_size],
                        );
                    }
                })?;
            }
            let chunk_requests: Vec<SampleRequest> = (requests.requests[sampled.len()..].iter())
                .take_while(|request| request.row < first_row + chunk.len())
                .map(|request| SampleRequest { row: request.row - first_row, ..*request })
                .collect();
            let chunk_requests = SampleRequests { requests: &chunk_requests, ..*requests };
            let Some(tokens) = decoder.backend.sample(&logits, &chunk_requests)? else {
                return Ok(None);
            };
            sampled.extend(tokens);
            first_row += chunk.len();
        }
        Ok(Some(sampled))
    }

    fn log_probs(&mut self, batch: &TokenBatch, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let decoder = self.decoder;
        let pass = decoder.start_pass(batch)?;
        let by_row: Vec<&[RowToken]> = tokens.chunk_by(|a, b| a.row == b.row).collect();
        let rows: Vec<usize> = by_row.iter().map(|tokens| tokens[0].row).collect();
        let (last, earlier) = decoder.layers.split_last().context("the model has no layers")?;
        let hidden = decoder.forward_no_grad(&pass, &mut self.kv_cache, earlier)?;
        let Some(hidden) = last.forward_at_rows(&pass, &mut self.kv_cache, &hidden, &rows)? else {
            return Ok(vec![]);
        };

        // Row `n` of `hidden` now belongs to `by_row[n]`.
        let hidden_rows: Vec<usize> = (0..rows.len()).collect();
        let mut log_probs = Vec::with_capacity(tokens.len());
        for chunk in decoder.split_into_chunks(&hidden_rows) {
            let logits = decoder.apply_lm_head(&decoder.final_states(&pass, &hidden, chunk)?)?;
            let mut chunk_tokens = vec![];
            for (row, &hidden_row) in chunk.iter().enumerate() {
                chunk_tokens
                    .extend(by_row[hidden_row].iter().map(|&token| RowToken { row, ..token }));
            }
            log_probs.extend(decoder.backend.gather_log_probs(&logits, &chunk_tokens)?);
        }
        Ok(log_probs)
    }

    fn free_slot(&mut self, slot: usize) {
        self.kv_cache.free_slot(slot);
    }

    #[cfg(test)]
    fn logits(&mut self, batch: &TokenBatch, rows: &[usize]) -> Result<candle_core::Tensor> {
        let decoder = self.decoder;
        let pass = decoder.start_pass(batch)?;
        let hidden = decoder.forward_no_grad(&pass, &mut self.kv_cache, &decoder.layers)?;
        let logits = decoder.apply_lm_head(&decoder.final_states(&pass, &hidden, rows)?)?;
        decoder.backend.to_tensor(&logits)
    }
}
