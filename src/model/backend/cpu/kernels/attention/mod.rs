//! Causal attention over a KV cache, a tile of queries at a time, so that the whole score matrix
//! never exists. Prefill and decode are the same code: in decode, a tile has one token.
//!
//! For one tile (see `tile.rs`), with `tile_rows = tokens * num_kv_groups`:
//!
//! ```text
//! q                                 [tile_rows, head_dim]
//! k, v                              [context_len, head_dim]   all that the last token can see
//! scores = q · kᵀ                   [tile_rows, context_len]
//! probs  = softmax(scale * scores)  [tile_rows, context_len]  0 where a query cannot see the key
//! y      = probs · v                [tile_rows, head_dim]
//! ```
//!
//! The query heads that share a KV head are rows of one GEMM, so keys are not copied for them.
//! With a sliding window, the keys that no query of the tile can see are skipped.
//! A context may span several slots of the cache. Scores are laid out by position and summed in that
//! order, wherever one slot ends and the next begins, so sharing a prefix changes no bit of `y`.

mod backward;
mod kv_cache;
mod tile;

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result};
use rayon::prelude::*;

use self::kv_cache::{HeadLayout, KeyCache, ValueCache};
use self::tile::{
    cap_scores, gather_tile, head_slice, masked_softmax, scatter_tile, split_into_tiles,
};
use super::gemm::{Gemm, GemmLhs};
use super::microkernel::Microkernel;
use crate::model::backend::KvCache;
use crate::model::backend::cpu::support::isa::LANES;
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::ParForEach;
use crate::model::batch::TokenBatch;
use crate::model::config::AttentionConfig;

/// The keys and values of a batch with fewer tokens than this are stored by one thread.
const MIN_TOKENS_FOR_PARALLEL_STORE: usize = 8;
/// A slot that is reused gives up its buffers if they hold more tokens than this. Otherwise every
/// slot would in time grow to the size of the longest text.
const MAX_REUSED_TOKENS: usize = 256;

/// The microkernels of attention's products.
#[derive(Clone, Copy)]
pub struct AttentionKernels {
    /// The one whose rhs is keys or values. They are stored in its layout.
    pub cached: &'static Microkernel,
    pub f32: &'static Microkernel,
}

impl AttentionKernels {
    fn head_layout(self, config: &AttentionConfig) -> HeadLayout {
        HeadLayout { format: self.cached.format, head_dim: config.head_dim }
    }
}

/// The CPU's KV cache, with the layout of the batch that it was last prepared for.
pub struct CpuKvCache {
    kernels: AttentionKernels,
    /// The attention of each layer that has keys and values.
    configs: Vec<Option<AttentionConfig>>,
    /// The cached heads, indexed by `[layer][slot * num_kv_heads + kv_head]`.
    layers: Vec<Vec<HeadCache>>,
    /// The buffers of a cleared layer, for the next layer to use.
    spare_heads: Vec<HeadCache>,
    /// For each slot, the index of the batch's segment that appends to it, if any does.
    segment_of_slot: Vec<Option<usize>>,
    tiles: Vec<QueryTile>,
}

/// The keys and values of one KV head, in one slot of one layer.
#[derive(Default)]
struct HeadCache {
    keys: KeyCache,
    values: ValueCache,
}

/// The part of one slot that a tile attends to.
struct ContextSlot<'a> {
    cache: &'a HeadCache,
    /// How many of the slot's first tokens are left out, since they lie before the sliding window.
    skipped: usize,
    /// The positions of the other tokens in their sequence.
    positions: Range<usize>,
}

/// Consecutive tokens of one segment, which attend together.
struct QueryTile {
    segment_index: usize,
    /// The tokens' rows in the batch.
    tokens: Range<usize>,
}

impl CpuKvCache {
    pub fn new(kernels: AttentionKernels, configs: Vec<Option<AttentionConfig>>) -> Self {
        Self {
            kernels,
            spare_heads: vec![],
            layers: configs.iter().map(|_| vec![]).collect(),
            configs,
            segment_of_slot: vec![],
            tiles: vec![],
        }
    }

    fn config(&self, layer: usize) -> Result<AttentionConfig> {
        self.configs[layer].context("the layer has no keys and values")
    }

    /// Returns `y` for the tile of `tokens` and `kv_head`.
    fn attend_tile(
        &self,
        batch: &TokenBatch,
        layer: usize,
        config: &AttentionConfig,
        QueryTile { segment_index, tokens }: &QueryTile,
        kv_head: usize,
        q: &Matrix,
    ) -> Matrix {
        let segment = &batch.segments[*segment_index];
        let AttentionConfig { num_kv_heads, head_dim, .. } = *config;
        let layout = self.kernels.head_layout(config);
        let queries = gather_tile(q, config, tokens.clone(), kv_head);
        let first_visible = config.visible_positions(batch.positions[tokens.start]).start;
        let context_len = batch.positions[tokens.end - 1] + 1;
        let context_slots = || {
            let slots = batch.context_spans(segment).iter().scan(0, move |start, span| {
                // Only whole panels of keys can be skipped.
                let skipped = first_visible.saturating_sub(*start) / LANES * LANES;
                let positions = *start + skipped..context_len.min(*start + span.length);
                *start += span.length;
                let cache = &self.layers[layer][span.slot * num_kv_heads + kv_head];
                Some(ContextSlot { cache, skipped, positions })
            });
            slots.filter(move |slot| slot.positions.end > first_visible)
        };

        // The GEMM writes whole panels, so a slot's scores spill past its end. The next slot's
        // scores overwrite the spill, and the last slot's falls in `LANES` spare columns.
        let mut scores = Matrix::scratch(queries.rows(), context_len + LANES);
        let stride = scores.stride();
        for ContextSlot { cache, skipped, positions } in context_slots() {
            let keys = cache.keys.as_rhs(layout, skipped..skipped + positions.len());
            let out = &mut scores.data_mut()[positions.start..];
            Gemm::new(self.kernels.cached, GemmLhs::from_matrix(&queries), keys, out, stride).run();
        }

        for tile_row in 0..queries.rows() {
            let position = batch.positions[tokens.start + tile_row / config.num_kv_groups()];
            let visible = config.visible_positions(position);
            let row = &mut scores.row_mut(tile_row)[..context_len];
            let scale = cap_scores(&mut row[visible.clone()], config);
            masked_softmax(row, visible, scale);
        }

        let mut y = Matrix::scratch(queries.rows(), head_dim);
        for (index, ContextSlot { cache, skipped, positions }) in context_slots().enumerate() {
            let probs = GemmLhs::from_matrix(&scores).slice_steps(positions);
            let values = cache.values.as_rhs(layout, skipped);
            Gemm::into_matrix(self.kernels.cached, probs, values, &mut y)
                .part_of_split_sum(index == 0)
                .run();
        }
        y
    }
}

impl KvCache<Matrix> for CpuKvCache {
    fn free_slot(&mut self, slot: usize) {
        for (heads, config) in self.layers.iter_mut().zip(&self.configs) {
            let Some(config) = config else { continue };
            let own = heads.iter_mut().skip(slot * config.num_kv_heads).take(config.num_kv_heads);
            own.for_each(|cache| *cache = HeadCache::default());
        }
    }

    fn clear_layer(&mut self, layer: usize) {
        self.spare_heads = std::mem::take(&mut self.layers[layer]);
    }

    fn prepare(&mut self, batch: &TokenBatch) -> Result<()> {
        self.segment_of_slot.fill(None);
        self.tiles.clear();
        for (segment_index, segment) in batch.segments.iter().enumerate() {
            self.segment_of_slot.resize(self.segment_of_slot.len().max(segment.slot + 1), None);
            self.segment_of_slot[segment.slot] = Some(segment_index);
            let tiles = split_into_tiles(segment.rows.clone());
            self.tiles.extend(tiles.map(|tokens| QueryTile { segment_index, tokens }));
        }
        Ok(())
    }

    fn store(&mut self, batch: &TokenBatch, layer: usize, k: &Matrix, v: &Matrix) -> Result<()> {
        let config = self.config(layer)?;
        let AttentionConfig { num_kv_heads, head_dim, .. } = config;
        let layout = self.kernels.head_layout(&config);
        let heads = &mut self.layers[layer];
        let is_new_layer = heads.is_empty();
        if is_new_layer {
            *heads = std::mem::take(&mut self.spare_heads);
        }
        heads.resize_with(self.segment_of_slot.len() * num_kv_heads, HeadCache::default);
        let is_small = batch.tokens.len() < MIN_TOKENS_FOR_PARALLEL_STORE;
        let heads = heads.par_iter_mut().with_min_len(if is_small { usize::MAX } else { 1 });
        heads.enumerate().par_for_each(|(index, cache)| {
            let Some(segment_index) = self.segment_of_slot[index / num_kv_heads] else { return };
            let segment = &batch.segments[segment_index];
            let kv_head = index % num_kv_heads;
            let is_reused = !is_new_layer && segment.cached_len == 0;
            if is_reused && cache.keys.capacity(layout) > MAX_REUSED_TOKENS {
                *cache = HeadCache::default();
            }
            for (row, token) in segment.rows.clone().zip(segment.cached_len..) {
                cache.keys.set(layout, token, head_slice(k.row(row), kv_head, head_dim));
                cache.values.set(layout, token, head_slice(v.row(row), kv_head, head_dim));
            }
        });
        Ok(())
    }

    fn attend(&mut self, batch: &TokenBatch, layer: usize, q: &Matrix) -> Result<Matrix> {
        let config = &self.config(layer)?;
        let num_kv_heads = config.num_kv_heads;
        let out = Mutex::new(Matrix::scratch(q.rows(), q.columns()));
        (0..self.tiles.len() * num_kv_heads).into_par_iter().par_for_each(|task| {
            let kv_head = task % num_kv_heads;
            let tile = &self.tiles[task / num_kv_heads];
            let y = self.attend_tile(batch, layer, config, tile, kv_head, q);
            scatter_tile(&y, config, tile.tokens.start, kv_head, &out);
        });
        Ok(out.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn attend_backward(
        &mut self,
        batch: &TokenBatch,
        layer: usize,
        qkv: [&Matrix; 3],
        dy: &Matrix,
    ) -> Result<[Matrix; 3]> {
        Ok(backward::attend_backward(self.kernels, &self.config(layer)?, batch, qkv, dy))
    }
}
