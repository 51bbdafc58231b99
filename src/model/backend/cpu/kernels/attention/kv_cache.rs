//! Stores one head's keys or values, in the layouts that attention's GEMMs read without copying.
//!
//! ```text
//! KeyCache     [tokens / LANES, head_dim, LANES]    the rhs of scores = q · kᵀ
//! ValueCache   [tokens, head_dim padded to LANES]   the rhs of y = probs · v
//! ```

use std::ops::Range;

use bytemuck::Zeroable;

use crate::model::backend::cpu::kernels::gemm::GemmRhs;
use crate::model::backend::cpu::support::buffer::CpuCacheLine;
use crate::model::backend::cpu::support::isa::LANES;

/// One head's vectors with tokens as columns, for taking a dot product with each of them.
#[derive(Default)]
pub struct KeyCache(Vec<CpuCacheLine>);

impl KeyCache {
    /// Stores the `[head_dim]` vector of the token at index `token`.
    pub fn set(&mut self, token: usize, head: &[f32]) {
        let panel = chunk_mut(&mut self.0, token / LANES, head.len());
        for (line, value) in panel.iter_mut().zip(head) {
            line.0[token % LANES] = *value;
        }
    }

    /// Returns how many tokens fit in the buffer.
    pub fn capacity(&self, head_dim: usize) -> usize {
        self.0.len() / head_dim * LANES
    }

    /// Returns these `tokens`, which start at a multiple of `LANES`. Arbitrary values fill the rest
    /// of their last panel.
    pub fn as_rhs(&self, tokens: Range<usize>, head_dim: usize) -> GemmRhs<'_> {
        let panels = bytemuck::cast_slice(&self.0[tokens.start / LANES * head_dim..]);
        GemmRhs::packed(panels, tokens.len().div_ceil(LANES), head_dim, LANES)
    }
}

/// One head's vectors with tokens as rows, for taking a weighted sum of them.
#[derive(Default)]
pub struct ValueCache(Vec<CpuCacheLine>);

impl ValueCache {
    /// Stores the `[head_dim]` vector of the token at index `token`.
    pub fn set(&mut self, token: usize, head: &[f32]) {
        let row = chunk_mut(&mut self.0, token, head.len().div_ceil(LANES));
        bytemuck::cast_slice_mut(row)[..head.len()].copy_from_slice(head);
    }

    /// Returns the tokens from `first` on. The GEMM reads as many as its lhs has steps.
    pub fn as_rhs(&self, first: usize, head_dim: usize) -> GemmRhs<'_> {
        let rows = bytemuck::cast_slice(&self.0[first * head_dim.div_ceil(LANES)..]);
        GemmRhs::row_major(rows, head_dim.next_multiple_of(LANES))
    }
}

/// Returns the chunk of `chunk_len` lines at `index`, and grows the buffer to hold it if need be.
///
/// The buffer never shrinks, so a reused slot allocates nothing.
fn chunk_mut(
    buffer: &mut Vec<CpuCacheLine>,
    index: usize,
    chunk_len: usize,
) -> &mut [CpuCacheLine] {
    let end = (index + 1) * chunk_len;
    if buffer.len() < end {
        buffer.resize(end, CpuCacheLine::zeroed());
    }
    &mut buffer[end - chunk_len..end]
}
