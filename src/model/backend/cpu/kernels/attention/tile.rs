//! Cuts queries into tiles, and has the steps on a tile that the forward and backward passes share.
//!
//! A *tile* is up to `TILE_TOKENS` consecutive tokens of one segment, for one KV head. As a matrix it
//! is `[tokens * num_kv_groups, head_dim]`: a row for each token and each query head of that KV head.

use std::ops::Range;
use std::sync::Mutex;

use crate::model::backend::cpu::kernels::{activation, rowwise};
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::spin_lock;
use crate::model::config::AttentionConfig;

/// The number of query tokens whose scores are held at once.
const TILE_TOKENS: usize = 16;

/// Cuts a segment's rows of the batch into the tokens of each tile.
pub fn split_into_tiles(rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(TILE_TOKENS).map(move |start| start..rows.end.min(start + TILE_TOKENS))
}

/// Returns one head of a token's row.
pub fn head_slice(row: &[f32], head: usize, head_dim: usize) -> &[f32] {
    &row[head * head_dim..][..head_dim]
}

/// Copies a tile out of `x`, which is `[batch tokens, num_heads * head_dim]`.
pub fn gather_tile(
    x: &Matrix,
    config: &AttentionConfig,
    tokens: Range<usize>,
    kv_head: usize,
) -> Matrix {
    let num_kv_groups = config.num_kv_groups();
    let mut tile = Matrix::scratch(tokens.len() * num_kv_groups, config.head_dim);
    for tile_row in 0..tile.rows() {
        let token = tokens.start + tile_row / num_kv_groups;
        let head = kv_head * num_kv_groups + tile_row % num_kv_groups;
        tile.row_mut(tile_row).copy_from_slice(head_slice(x.row(token), head, config.head_dim));
    }
    tile
}

/// Copies a tile to its place in `out`, which undoes `gather_tile`.
///
/// Copying is so much quicker than attending that one lock on all of `out` is enough.
pub fn scatter_tile(
    tile: &Matrix,
    config: &AttentionConfig,
    first_token: usize,
    kv_head: usize,
    out: &Mutex<Matrix>,
) {
    let num_kv_groups = config.num_kv_groups();
    let head_dim = config.head_dim;
    let mut out = spin_lock(out);
    for tile_row in 0..tile.rows() {
        let token = first_token + tile_row / num_kv_groups;
        let head = kv_head * num_kv_groups + tile_row % num_kv_groups;
        out.row_mut(token)[head * head_dim..][..head_dim].copy_from_slice(tile.row(tile_row));
    }
}

/// Applies the layer's scale and soft cap to a query's scores, if it has a cap. Returns the factor
/// by which the softmax must still multiply them.
pub fn cap_scores(scores: &mut [f32], config: &AttentionConfig) -> f32 {
    let Some(cap) = config.softcap else { return config.scale };
    activation::softcap(scores, config.scale, cap);
    1.0
}

/// Replaces one query's `visible` scores with their softmax, and the others with zeros.
pub fn masked_softmax(scores: &mut [f32], visible: Range<usize>, scale: f32) {
    scores[..visible.start].fill(0.0);
    scores[visible.end..].fill(0.0);
    rowwise::softmax(&mut scores[visible], scale);
}
