//! Stores one head's keys or values, in the layouts that attention's GEMMs read without copying.
//!
//! ```text
//! KeyCache     [tokens / LANES, head_dim, step]     the rhs of scores = q · kᵀ
//! ValueCache   [tokens, head_dim / LANES, step]     the rhs of y = probs · v
//! ```
//!
//! A step is 16 values in the microkernel's layout, which is `F32` or `Bf16Columns`.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};

use crate::model::backend::cpu::kernels::gemm::GemmRhs;
use crate::model::backend::cpu::kernels::microkernel::GemmPanelLayout;
use crate::model::backend::cpu::kernels::panel::bf16_pair;
use crate::model::backend::cpu::support::buffer::CpuCacheLine;
use crate::model::backend::cpu::support::isa::{LANES, vectorised};

/// How a head's vectors are stored.
#[derive(Clone, Copy)]
pub struct HeadLayout {
    pub format: GemmPanelLayout,
    pub head_dim: usize,
}

/// One head's vectors with tokens as columns, for taking a dot product with each of them.
#[derive(Default)]
pub struct KeyCache(Vec<CpuCacheLine>);

impl KeyCache {
    /// Stores the `[head_dim]` vector of the token at index `token`.
    pub fn set(&mut self, layout: HeadLayout, token: usize, head: &[f32]) {
        let panel = chunk_mut(&mut self.0, token / LANES, layout.key_panel_words());
        let lane = token % LANES;
        if layout.format == GemmPanelLayout::F32 {
            for (step, value) in panel.as_chunks_mut::<LANES>().0.iter_mut().zip(head) {
                step[lane] = value.to_bits();
            }
            return;
        }
        let half = lane % 8 * 2 + lane / 8;
        for (step, &value) in cast_slice_mut::<_, [u16; LANES]>(panel).iter_mut().zip(head) {
            step[half] = bf16_pair(value, 0.0) as u16;
        }
    }

    /// Returns how many tokens fit in the buffer.
    pub fn capacity(&self, layout: HeadLayout) -> usize {
        self.0.len() * LANES / layout.key_panel_words() * LANES
    }

    /// Returns these `tokens`, which start at a multiple of `LANES`. Arbitrary values fill the rest
    /// of their last panel.
    pub fn as_rhs(&self, layout: HeadLayout, tokens: Range<usize>) -> GemmRhs<'_> {
        let panels = &cast_slice(&self.0)[tokens.start / LANES * layout.key_panel_words()..];
        let words_per_step = layout.format.words_per_step();
        GemmRhs::packed(panels, tokens.len().div_ceil(LANES), layout.head_dim, words_per_step)
    }
}

/// One head's vectors with tokens as rows, for taking a weighted sum of them.
#[derive(Default)]
pub struct ValueCache(Vec<CpuCacheLine>);

impl ValueCache {
    /// Stores the `[head_dim]` vector of the token at index `token`.
    pub fn set(&mut self, layout: HeadLayout, token: usize, head: &[f32]) {
        let row = chunk_mut(&mut self.0, token, layout.value_row_words());
        if layout.format == GemmPanelLayout::F32 {
            return row[..head.len()].copy_from_slice(cast_slice(head));
        }
        let (whole, rest) = head.as_chunks::<LANES>();
        let mut last = [0.0; LANES];
        last[..rest.len()].copy_from_slice(rest);
        vectorised(
            #[inline(always)]
            || {
                for (index, step) in row.as_chunks_mut::<8>().0.iter_mut().enumerate() {
                    let values = whole.get(index).unwrap_or(&last);
                    *step = from_fn(|lane| bf16_pair(values[lane], values[lane + 8]));
                }
            },
        );
    }

    /// Returns the tokens from `first` on. The GEMM reads as many as its lhs has steps.
    pub fn as_rhs(&self, layout: HeadLayout, first: usize) -> GemmRhs<'_> {
        let rows = &cast_slice(&self.0)[first * layout.value_row_words()..];
        GemmRhs::row_major(rows, layout.head_dim.div_ceil(LANES), layout.format.words_per_step())
    }
}

impl HeadLayout {
    fn key_panel_words(self) -> usize {
        self.head_dim * self.format.words_per_step()
    }

    fn value_row_words(self) -> usize {
        self.head_dim.div_ceil(LANES) * self.format.words_per_step()
    }
}

/// Returns the chunk of `chunk_words` at `index`, and grows the buffer to hold it if need be.
///
/// The buffer never shrinks, so a reused slot allocates nothing.
fn chunk_mut(buffer: &mut Vec<CpuCacheLine>, index: usize, chunk_words: usize) -> &mut [u32] {
    let end = (index + 1) * chunk_words;
    if buffer.len() * LANES < end {
        buffer.resize(end.div_ceil(LANES), CpuCacheLine::zeroed());
    }
    &mut cast_slice_mut(buffer)[end - chunk_words..end]
}
