//! Runs the decoder batch by batch for generation and likelihoods, keeping its cache in between.

use std::ops::Range;

use anyhow::Result;

use super::cache::DecoderCache;
use super::pass::PassSettings;
use super::{Decoder, run_layers};
use crate::model::backend::Backend;
use crate::model::backend::sampling::{SampleRequest, SampleRequests, SampledToken};
use crate::model::batch::{RowToken, TokenBatch};
use crate::model::network::{DecodeSession, LogitsVisitor};

/// A decoder together with the cache of one session.
pub struct CachedDecoder<'a, B: Backend> {
    decoder: &'a Decoder<B>,
    cache: DecoderCache<B>,
}

impl<'a, B: Backend> CachedDecoder<'a, B> {
    pub fn new(decoder: &'a Decoder<B>) -> Self {
        Self { decoder, cache: decoder.new_cache() }
    }

    /// Runs `batch`, and calls `visit` with the logits of `rows`, a range of that list at a time.
    fn run(
        &mut self,
        batch: &TokenBatch,
        rows: &[usize],
        mut visit: impl FnMut(Range<usize>, B::Matrix) -> Result<()>,
    ) -> Result<()> {
        let Self { decoder, cache } = self;
        let settings = PassSettings { keeps_cache: true, ..PassSettings::default() };
        let (pass, hidden) = decoder.start_pass(cache, batch, rows, settings)?;
        if rows.is_empty() {
            let last = decoder.config.last_caching_layer();
            let hidden = run_layers(&pass, cache, &decoder.layers[..last], hidden)?;
            return decoder.layers[last].mix_no_grad(&pass, cache, hidden).map(drop);
        }
        let hidden = run_layers(&pass, cache, &decoder.layers, hidden)?;
        for chunk in decoder.split_into_chunks(&Vec::from_iter(0..rows.len())) {
            let logits = decoder.apply_lm_head(&decoder.final_states(&pass, &hidden, chunk)?)?;
            visit(chunk[0]..chunk[0] + chunk.len(), logits)?;
        }
        Ok(())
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
        let Decoder { backend, config, .. } = self.decoder;
        let mut by_chunk = vec![];
        self.run(batch, rows, |chunk, logits| {
            if let Some(visit) = &mut visit_logits {
                backend.read_rows(&logits, &mut |values, stride| {
                    for (index, row) in chunk.clone().enumerate() {
                        visit(row, &values[index * stride..][..config.vocab_size]);
                    }
                })?;
            }
            let chunk_requests: Vec<SampleRequest> = (requests.requests.iter())
                .filter(|request| chunk.contains(&request.row))
                .map(|request| SampleRequest { row: request.row - chunk.start, ..*request })
                .collect();
            by_chunk.push(
                backend
                    .sample(&logits, &SampleRequests { requests: &chunk_requests, ..*requests })?,
            );
            Ok(())
        })?;
        let by_chunk: Option<Vec<_>> = by_chunk.into_iter().collect();
        Ok(by_chunk.map(|tokens| tokens.concat()))
    }

    fn log_probs(&mut self, batch: &TokenBatch, tokens: &[RowToken]) -> Result<Vec<f32>> {
        let backend = &self.decoder.backend;
        let by_row: Vec<&[RowToken]> = tokens.chunk_by(|a, b| a.row == b.row).collect();
        let rows: Vec<usize> = by_row.iter().map(|tokens| tokens[0].row).collect();
        let mut log_probs = Vec::with_capacity(tokens.len());
        self.run(batch, &rows, |chunk, logits| {
            let mut chunk_tokens = vec![];
            for (row, tokens) in by_row[chunk].iter().enumerate() {
                chunk_tokens.extend(tokens.iter().map(|&token| RowToken { row, ..token }));
            }
            log_probs.extend(backend.gather_log_probs(&logits, &chunk_tokens)?);
            Ok(())
        })?;
        Ok(log_probs)
    }

    fn free_slot(&mut self, slot: usize) {
        self.cache.free_slot(slot);
    }

    #[cfg(test)]
    fn logits(&mut self, batch: &TokenBatch, rows: &[usize]) -> Result<candle_core::Tensor> {
        let backend = &self.decoder.backend;
        let mut chunks = vec![];
        self.run(batch, rows, |_, logits| {
            backend.to_tensor(&logits).map(|logits| chunks.push(logits))
        })?;
        Ok(candle_core::Tensor::cat(&chunks, 0)?)
    }
}
