//! Causal attention, a few tokens at a time, so that the whole score matrix never exists.
//!
//! The query heads that share a key head are rows of one product, so keys are not copied for them.
//! Scores are laid out by position and summed in that order, wherever one slot ends and the next
//! begins: sharing a prefix changes no bit of the result.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use anyhow::Result;
use rayon::prelude::*;

use super::matrix::{LANES, Matrix};
use super::product::{Left, Product};
use super::spread::{Spread, lock_awake};
use super::strip::{Columns, Rows};
use super::tile::Kernel;
use super::{attention_backward, rows};
use crate::model::backend::KvCache;
use crate::model::batch::{Batch, Segment};
use crate::model::config::AttentionConfig;

/// Tokens whose scores are held together.
pub const TILE_TOKENS: usize = 16;

pub struct TiledAttention {
    kernel: &'static Kernel,
    heads: AttentionConfig,
    /// For each layer, slot and key head.
    cache: Vec<Vec<(Columns, Rows)>>,
    /// The segment that appends to each slot in this batch.
    writers: Vec<Option<usize>>,
    /// A segment and some of its rows.
    tiles: Vec<(usize, Range<usize>)>,
    turns: Matrix,
}

impl TiledAttention {
    pub fn new(kernel: &'static Kernel, heads: AttentionConfig, layers: usize) -> Self {
        let cache = std::iter::repeat_with(Vec::new).take(layers).collect();
        Self { kernel, heads, cache, writers: vec![], tiles: vec![], turns: Matrix::default() }
    }

    fn store(&mut self, batch: &Batch, layer: usize, k: &Matrix, v: &Matrix) {
        let AttentionConfig { num_kv_heads: keys, head_dim: width, .. } = self.heads;
        let strips = &mut self.cache[layer];
        strips.resize_with(self.writers.len() * keys, Default::default);
        let least = if batch.tokens.len() < 8 { usize::MAX } else { 1 };
        strips.par_iter_mut().with_min_len(least).enumerate().spread(|(index, (columns, rows))| {
            let Some(writer) = self.writers[index / keys] else { return };
            let segment = &batch.segments[writer];
            for (row, token) in segment.rows.clone().zip(segment.cached_len..) {
                columns.set(token, head(k.row(row), index % keys, width));
                rows.set(token, head(v.row(row), index % keys, width));
            }
        });
    }

    /// One row for each of `tokens` and each query head of `key_head`.
    fn attend_tile(
        &self,
        batch: &Batch,
        layer: usize,
        segment: &Segment,
        tokens: Range<usize>,
        key_head: usize,
        q: &Matrix,
    ) -> Matrix {
        let (width, group) = (self.heads.head_dim, self.heads.num_kv_groups());
        let queries = gather(q, &self.heads, tokens.clone(), key_head);
        let visible = batch.positions[tokens.end - 1] + 1;
        let strips = || {
            batch.context(segment).iter().scan(0, move |start, span| {
                let positions = *start..visible.min(*start + span.length);
                *start = positions.end;
                Some((
                    positions,
                    &self.cache[layer][span.slot * self.heads.num_kv_heads + key_head],
                ))
            })
        };

        // A span's last panel spills past its end, into the next span's place or the margin.
        let mut scores = Matrix::scratch(queries.rows(), visible + LANES);
        let stride = scores.stride();
        for (positions, (keys, _)) in strips() {
            let out = &mut scores.data_mut()[positions.start..];
            Product::new(
                self.kernel,
                Left::of(&queries),
                keys.first(positions.len(), width),
                out,
                stride,
            )
            .run();
        }
        for index in 0..queries.rows() {
            let seen = batch.positions[tokens.start + index / group] + 1;
            causal_softmax(&mut scores.row_mut(index)[..visible], seen, self.heads.scale());
        }
        let mut out = Matrix::scratch(queries.rows(), width);
        for (positions, (_, values)) in strips() {
            let weights = Left::of(&scores).only_steps(positions.clone());
            Product::into_matrix(self.kernel, weights, values.all(width), &mut out)
                .part_of_a_sum(positions.start == 0)
                .run();
        }
        out
    }
}

pub fn head(row: &[f32], index: usize, width: usize) -> &[f32] {
    &row[index * width..][..width]
}

/// One row for each of `tokens` and each query head of `key_head`, copied out of `x`.
pub fn gather(
    x: &Matrix,
    heads: &AttentionConfig,
    tokens: Range<usize>,
    key_head: usize,
) -> Matrix {
    let group = heads.num_kv_groups();
    let mut gathered = Matrix::scratch(tokens.len() * group, heads.head_dim);
    for index in 0..gathered.rows() {
        let from = head(
            x.row(tokens.start + index / group),
            key_head * group + index % group,
            heads.head_dim,
        );
        gathered.row_mut(index).copy_from_slice(from);
    }
    gathered
}

/// Undoes `gather`. Copying is so much quicker than attending that one lock is enough.
pub fn scatter(
    gathered: &Matrix,
    heads: &AttentionConfig,
    first_token: usize,
    key_head: usize,
    into: &Mutex<Matrix>,
) {
    let (group, width) = (heads.num_kv_groups(), heads.head_dim);
    let mut into = lock_awake(into);
    for index in 0..gathered.rows() {
        let row = into.row_mut(first_token + index / group);
        row[(key_head * group + index % group) * width..][..width]
            .copy_from_slice(gathered.row(index));
    }
}

pub fn causal_softmax(scores: &mut [f32], seen: usize, scale: f32) {
    let (past, future) = scores.split_at_mut(seen);
    rows::softmax(past, scale);
    future.fill(0.0);
}

pub fn tiles(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(TILE_TOKENS).map(move |start| start..rows.end.min(start + TILE_TOKENS))
}

impl KvCache<Matrix> for TiledAttention {
    fn prepare(&mut self, batch: &Batch) -> Result<()> {
        self.writers.fill(None);
        self.tiles.clear();
        for (index, segment) in batch.segments.iter().enumerate() {
            self.writers.resize(self.writers.len().max(segment.slot + 1), None);
            self.writers[segment.slot] = Some(index);
            self.tiles.extend(tiles(segment.rows.clone()).map(|tokens| (index, tokens)));
        }
        let frequencies = &self.heads.inv_freq;
        self.turns =
            Matrix::scratch(batch.tokens.len(), self.heads.head_dim).each_row(|index, row| {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let angle = batch.positions[index] as f32 * frequency;
                    (row[frequencies.len() + pair], row[pair]) = angle.sin_cos();
                }
            });
        Ok(())
    }

    fn apply_rope(&self, x: Matrix, direction: f32) -> Result<Matrix> {
        Ok(x.each_row(|index, row| rows::rotate(row, self.turns.row(index), direction)))
    }

    fn attend(&mut self, batch: &Batch, layer: usize, [q, k, v]: &[Matrix; 3]) -> Result<Matrix> {
        self.store(batch, layer, k, v);
        let out = Mutex::new(Matrix::scratch(q.rows(), q.columns()));
        (0..self.tiles.len() * self.heads.num_kv_heads).into_par_iter().spread(|task| {
            let (key_head, (segment, tokens)) =
                (task % self.heads.num_kv_heads, &self.tiles[task / self.heads.num_kv_heads]);
            let attended = self.attend_tile(
                batch,
                layer,
                &batch.segments[*segment],
                tokens.clone(),
                key_head,
                q,
            );
            scatter(&attended, &self.heads, tokens.start, key_head, &out);
        });
        Ok(out.into_inner().unwrap_or_else(PoisonError::into_inner))
    }

    fn attend_backward(
        &self,
        batch: &Batch,
        qkv: &[Matrix; 3],
        dy: &Matrix,
    ) -> Result<[Matrix; 3]> {
        Ok(attention_backward::gradients(self.kernel, &self.heads, batch, qkv, dy))
    }
}
