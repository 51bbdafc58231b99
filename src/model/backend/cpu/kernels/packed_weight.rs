//! Packs a weight matrix once into panels that the GEMM microkernel reads from start to end.
//!
//! ```text
//! weight   [out_features, in_features]
//! y  = x  · weightᵀ    the rhs has out_features columns, and an inner dimension of in_features
//! dx = dy · weight     the rhs has in_features columns, and an inner dimension of out_features
//! ```
//!
//! A packed rhs is `[panels, steps, words_per_step]`, and `GemmPanelLayout` says what a step holds. Below,
//! `k` is the inner index, and a `lane` is a column's position within its panel.

use std::sync::OnceLock;

use rayon::prelude::*;

use super::gemm::{Gemm, GemmLhs, GemmRhs};
use super::microkernel::{GemmPanelLayout, Microkernel};
use crate::model::backend::cpu::support::buffer::AlignedBuffer;
use crate::model::backend::cpu::support::isa::{LANES, vectorised};
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::ParForEach;

/// The weight of a linear layer or an embedding table, packed for the GEMM.
pub struct PackedWeight {
    forward: PackedPanels,
    /// The transpose of `forward`. Only training needs it, so it is packed on first use.
    backward: OnceLock<PackedPanels>,
}

impl PackedWeight {
    /// Packs the weight whose elements are `element(out_feature, in_feature)`.
    pub fn new(
        microkernel: &'static Microkernel,
        out_features: usize,
        in_features: usize,
        element: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        let forward = PackedPanels::new(microkernel, out_features, in_features, element);
        Self { forward, backward: OnceLock::new() }
    }

    /// Unpacks the weight's rows at `indices`, which is an embedding lookup.
    pub fn select_rows(&self, indices: &[u32]) -> Matrix {
        let element = self.forward.element_reader();
        Matrix::scratch(indices.len(), self.forward.inner_dim).update_rows(|index, row| {
            for (k, value) in row.iter_mut().enumerate() {
                *value = element(indices[index] as usize, k);
            }
        })
    }

    /// Returns `add_to + x · weightᵀ`.
    pub fn forward(&self, x: &Matrix, add_to: Option<Matrix>) -> Matrix {
        self.forward.multiply(x, add_to)
    }

    /// Returns `add_to + dy · weight`.
    pub fn backward(&self, dy: &Matrix, add_to: Option<Matrix>) -> Matrix {
        self.backward.get_or_init(|| self.forward.transposed()).multiply(dy, add_to)
    }
}

/// An `[inner_dim, columns]` GEMM rhs in its microkernel's format, padded with zeros to whole panels.
struct PackedPanels {
    microkernel: &'static Microkernel,
    columns: usize,
    inner_dim: usize,
    buffer: AlignedBuffer,
}

impl PackedPanels {
    /// Packs the matrix whose elements are `element(column, k)`.
    fn new(
        microkernel: &'static Microkernel,
        columns: usize,
        inner_dim: usize,
        element: impl Fn(usize, usize) -> f32 + Sync,
    ) -> Self {
        let format = microkernel.format;
        let words_per_panel = format.steps(inner_dim) * format.words_per_step();
        let total_words = columns.div_ceil(LANES) * words_per_panel;
        let mut buffer = AlignedBuffer::zeroed(total_words);
        let panels = buffer.floats_mut()[..total_words].par_chunks_mut(words_per_panel);
        panels.enumerate().par_for_each(|(panel, words)| {
            let padded = |lane: usize, k: usize| {
                let column = panel * LANES + lane;
                if column < columns && k < inner_dim { element(column, k) } else { 0.0 }
            };
            let words = bytemuck::cast_slice_mut(words);
            match format {
                GemmPanelLayout::F32 => {
                    fill_panel::<LANES>(words, |lane, step| padded(lane, step).to_bits());
                }
                GemmPanelLayout::Bf16Columns => fill_panel::<8>(words, |lane, step| {
                    bf16_pair(padded(lane, step), padded(lane + 8, step))
                }),
                GemmPanelLayout::Bf16Pairs => fill_panel::<LANES>(words, |lane, step| {
                    bf16_pair(padded(lane, 2 * step), padded(lane, 2 * step + 1))
                }),
            }
        });
        Self { microkernel, columns, inner_dim, buffer }
    }

    fn transposed(&self) -> Self {
        let element = self.element_reader();
        Self::new(self.microkernel, self.inner_dim, self.columns, move |k, column| {
            element(column, k)
        })
    }

    /// Returns a function that unpacks the element at `(column, k)`.
    #[inline(always)]
    fn element_reader(&self) -> impl Fn(usize, usize) -> f32 + Sync {
        let words: &[u32] = bytemuck::cast_slice(self.buffer.floats());
        let format = self.microkernel.format;
        let steps = format.steps(self.inner_dim);
        move |column, k| {
            let first_step = column / LANES * steps;
            let lane = column % LANES;
            // A bf16 is the high half of an f32. `half` is 0 for a word's low bf16, and 1 for its high.
            let widen = |word: u32, half: usize| word >> (16 * half) << 16;
            f32::from_bits(match format {
                GemmPanelLayout::F32 => words[(first_step + k) * LANES + lane],
                GemmPanelLayout::Bf16Columns => {
                    widen(words[(first_step + k) * 8 + lane % 8], lane / 8)
                }
                GemmPanelLayout::Bf16Pairs => {
                    widen(words[(first_step + k / 2) * LANES + lane], k % 2)
                }
            })
        }
    }

    /// Returns `add_to + x · self`.
    fn multiply(&self, x: &Matrix, add_to: Option<Matrix>) -> Matrix {
        assert_eq!(x.columns(), self.inner_dim);
        let format = self.microkernel.format;
        let paired = (format == GemmPanelLayout::Bf16Pairs).then(|| to_bf16_pairs(x));
        let lhs = GemmLhs::from_matrix(paired.as_ref().unwrap_or(x));
        let rhs = GemmRhs::packed(
            self.buffer.floats(),
            self.columns.div_ceil(LANES),
            format.steps(self.inner_dim),
            format.words_per_step(),
        );
        let accumulates = add_to.is_some();
        let mut out = add_to.unwrap_or_else(|| Matrix::scratch(x.rows(), self.columns));
        let gemm = Gemm::into_matrix(self.microkernel, lhs, rhs, &mut out);
        let gemm = if accumulates { gemm.accumulating() } else { gemm };
        gemm.run_parallel();
        out
    }
}

/// Fills a `[steps, WORDS]` panel with `word_at(lane, step)`.
#[inline(always)]
fn fill_panel<const WORDS: usize>(panel: &mut [u32], word_at: impl Fn(usize, usize) -> u32) {
    for (step, words) in panel.as_chunks_mut::<WORDS>().0.iter_mut().enumerate() {
        for (lane, word) in words.iter_mut().enumerate() {
            *word = word_at(lane, step);
        }
    }
}

/// Rounds two values to the nearest bf16, ties to even, and packs them in one word.
#[inline(always)]
fn bf16_pair(low: f32, high: f32) -> u32 {
    let round = |value: f32| {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
    };
    round(low) | round(high) << 16
}

/// Packs activations as the lhs for `GemmPanelLayout::Bf16Pairs`. Each f32 of the result holds two bf16.
fn to_bf16_pairs(x: &Matrix) -> Matrix {
    Matrix::scratch(x.rows(), x.columns().div_ceil(2)).update_rows(|index, words| {
        let (pairs, odd) = x.row(index).as_chunks::<2>();
        vectorised(
            #[inline(always)]
            || {
                for (word, [low, high]) in words.iter_mut().zip(pairs) {
                    *word = f32::from_bits(bf16_pair(*low, *high));
                }
            },
        );
        if let [last] = odd {
            words[pairs.len()] = f32::from_bits(bf16_pair(*last, 0.0));
        }
    })
}
