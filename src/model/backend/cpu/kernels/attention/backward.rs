//! Attention's backward pass. It recomputes each tile's probabilities, which the forward pass drops.
//!
//! For one tile, with the symbols of the forward pass in `mod.rs`:
//!
//! ```text
//! d_probs  = dy · vᵀ                            [tile_rows, context_len]
//! d_scores = softmax_backward(probs, d_probs)   [tile_rows, context_len]
//! dq       = d_scores · k                       [tile_rows, head_dim]
//! dk      += d_scoresᵀ · q                      [context_len, head_dim]
//! dv      += probsᵀ · dy                        [context_len, head_dim]
//! ```

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use rayon::prelude::*;

use super::AttentionKernels;
use super::kv_cache::{KeyCache, ValueCache};
use super::tile::{
    cap_scores, gather_tile, head_slice, masked_softmax, scatter_tile, split_into_tiles,
};
use crate::model::backend::cpu::kernels::gemm::{Gemm, GemmLhs, GemmRhs};
use crate::model::backend::cpu::kernels::{activation, rowwise};
use crate::model::backend::cpu::support::isa::LANES;
use crate::model::backend::cpu::support::matrix::{Matrix, SharedOutput};
use crate::model::backend::cpu::support::threads::ParForEach;
use crate::model::batch::{BatchSegment, TokenBatch};
use crate::model::config::AttentionConfig;

/// For each KV head, a segment gets one task per this many tokens, up to `MAX_TASKS_PER_SEGMENT`.
const TOKENS_PER_TASK: usize = 128;
const MAX_TASKS_PER_SEGMENT: usize = 8;

/// One thread's work: every `tile_step`th tile of a segment from `first_tile` on, for one KV head.
struct BackwardTask<'a> {
    segment: &'a BatchSegment,
    kv_head: usize,
    first_tile: usize,
    tile_step: usize,
}

/// One task's part of `dk` and `dv`, each `[the segment's context length, head_dim]`.
///
/// They are plain vectors because they change threads, and the buffer of a `Matrix` goes to the
/// pool of the thread that drops it.
#[derive(Clone, Default)]
struct PartialKvGrads {
    dk: Vec<f32>,
    dv: Vec<f32>,
}

/// Returns `[dq, dk, dv]` for the whole batch.
pub fn attend_backward(
    kernels: AttentionKernels,
    config: &AttentionConfig,
    batch: &TokenBatch,
    qkv: [&Matrix; 3],
    dy: &Matrix,
) -> [Matrix; 3] {
    let [_, k, v] = qkv;
    let tasks = plan_tasks(config, batch);
    let dq = Mutex::new(Matrix::scratch(dy.rows(), dy.columns()));
    let mut dk = Matrix::zeros_in_parallel(dy.rows(), k.columns());
    let mut dv = Matrix::zeros_in_parallel(dy.rows(), v.columns());
    // Tasks share keys, so each sums its own gradients, and those are added in a fixed order.
    // Taking the tasks in waves bounds how many such sums exist at once.
    for wave in tasks.chunks(16 * rayon::current_num_threads()) {
        let mut partials = vec![PartialKvGrads::default(); wave.len()];
        wave.par_iter().zip(&mut partials).par_for_each(|(task, partial)| {
            *partial = task.run(kernels, config, batch, qkv, dy, &dq);
        });
        let finished = Vec::from_iter(wave.iter().zip(&partials));
        let heads = Vec::from_iter(finished.chunk_by(|a, b| a.0.kv_head == b.0.kv_head));
        let totals = [SharedOutput::new(&mut dk), SharedOutput::new(&mut dv)];
        (0..2 * heads.len()).into_par_iter().par_for_each(|index| {
            for (task, partial) in heads[index / 2] {
                let first = task.kv_head * config.head_dim;
                let grads = [&partial.dk, &partial.dv][index % 2].chunks_exact(config.head_dim);
                for (row, grad) in task.context_rows(batch).zip(grads) {
                    // SAFETY: tasks are in order of head, so no other item has this head of this total.
                    rowwise::add(
                        unsafe { totals[index % 2].part_of_row(row, first..first + grad.len()) },
                        grad,
                    );
                }
            }
        });
    }
    [dq.into_inner().unwrap_or_else(PoisonError::into_inner), dk, dv]
}

/// Divides the batch into tasks. The number of threads plays no part, so it cannot change a sum.
fn plan_tasks<'a>(config: &AttentionConfig, batch: &'a TokenBatch) -> Vec<BackwardTask<'a>> {
    let mut tasks = vec![];
    for kv_head in 0..config.num_kv_heads {
        for segment in &batch.segments {
            let num_tasks = segment.rows.len().div_ceil(TOKENS_PER_TASK).min(MAX_TASKS_PER_SEGMENT);
            for first_tile in 0..num_tasks {
                tasks.push(BackwardTask { segment, kv_head, first_tile, tile_step: num_tasks });
            }
        }
    }
    tasks
}

impl BackwardTask<'_> {
    /// Returns the rows of the batch that the segment can see, in order of position.
    fn context_rows<'a>(&self, batch: &'a TokenBatch) -> impl Iterator<Item = usize> + 'a {
        batch
            .context_spans(self.segment)
            .iter()
            .flat_map(|span| batch.segments[span.slot].rows.clone())
    }

    /// Writes the gradients of this task's queries to `dq`, and returns its part of `dk` and `dv`.
    fn run(
        &self,
        kernels: AttentionKernels,
        config: &AttentionConfig,
        batch: &TokenBatch,
        [q, k, v]: [&Matrix; 3],
        dy: &Matrix,
        dq: &Mutex<Matrix>,
    ) -> PartialKvGrads {
        let head_dim = config.head_dim;
        let layout = kernels.head_layout(config);
        // This pass multiplies by kᵀ, k and vᵀ, so it also needs each in the other's layout.
        let mut k_transposed = KeyCache::default();
        let mut k_rows = ValueCache::default();
        let mut v_transposed = KeyCache::default();
        for (position, row) in self.context_rows(batch).enumerate() {
            let key = head_slice(k.row(row), self.kv_head, head_dim);
            k_transposed.set(layout, position, key);
            k_rows.set(layout, position, key);
            v_transposed.set(layout, position, head_slice(v.row(row), self.kv_head, head_dim));
        }
        let segment_context_len = batch.context_length(self.segment);
        let mut dk = Matrix::zeros(segment_context_len, head_dim);
        let mut dv = Matrix::zeros(segment_context_len, head_dim);
        let matmul = |lhs: &Matrix, rhs: GemmRhs, columns: usize| {
            let mut out = Matrix::scratch(lhs.rows(), columns);
            Gemm::into_matrix(kernels.cached, GemmLhs::from_matrix(lhs), rhs, &mut out).run();
            out
        };
        // Computes `sum[first_row..] += lhsᵀ · rhs`.
        let add_transposed_matmul = |lhs: &Matrix, rhs: &Matrix, sum: &mut Matrix, first_row| {
            let lhs = GemmLhs::from_matrix(lhs).transposed();
            let stride = sum.stride();
            let out = &mut sum.data_mut()[first_row * stride..];
            Gemm::new(kernels.f32, lhs, GemmRhs::from_matrix(rhs), out, stride)
                .accumulating_if(true)
                .run();
        };

        let tiles = split_into_tiles(self.segment.rows.clone());
        for tokens in tiles.skip(self.first_tile).step_by(self.tile_step) {
            // Whole panels of keys that lie before the sliding window are skipped.
            let first =
                config.visible_positions(batch.positions[tokens.start]).start / LANES * LANES;
            let keys = first..batch.positions[tokens.end - 1] + 1;
            let q = gather_tile(q, config, tokens.clone(), self.kv_head);
            let dy = gather_tile(dy, config, tokens.clone(), self.kv_head);
            // These two start as `scores` and `d_probs`, and the loop converts them in place.
            let mut probs = matmul(&q, k_transposed.as_rhs(layout, keys.clone()), keys.len());
            let mut d_scores = matmul(&dy, v_transposed.as_rhs(layout, keys.clone()), keys.len());
            for row in 0..q.rows() {
                let position = batch.positions[tokens.start + row / config.num_kv_groups()];
                let visible = config.visible_positions(position);
                let visible = visible.start - first..visible.end - first;
                softmax_both_ways(config, visible, probs.row_mut(row), d_scores.row_mut(row));
            }
            let dq_tile = matmul(&d_scores, k_rows.as_rhs(layout, first), head_dim);
            scatter_tile(&dq_tile, config, tokens.start, self.kv_head, dq);
            add_transposed_matmul(&d_scores, &q, &mut dk, first);
            add_transposed_matmul(&probs, &dy, &mut dv, first);
        }
        PartialKvGrads { dk: dk.to_vec(), dv: dv.to_vec() }
    }
}

/// Turns one query's `scores` into probabilities, and its `grad` from `d_probs` into `d_scores`.
fn softmax_both_ways(
    config: &AttentionConfig,
    visible: Range<usize>,
    scores: &mut [f32],
    grad: &mut [f32],
) {
    let scale = cap_scores(&mut scores[visible.clone()], config);
    let capped = config.softcap.map(|cap| (cap, scores[visible.clone()].to_vec()));
    masked_softmax(scores, visible.clone(), scale);
    rowwise::softmax_backward(scores, grad, config.scale);
    if let Some((cap, capped_scores)) = capped {
        activation::softcap_backward(&capped_scores, cap, &mut grad[visible]);
    }
}
