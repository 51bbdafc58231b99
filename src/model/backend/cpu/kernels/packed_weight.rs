//! Packs an f32 or bf16 weight once into panels that the GEMM microkernel reads from start to end.
//!
//! ```text
//! weight   [out_features, in_features]
//! y  = x  · weightᵀ    the rhs has out_features columns, and an inner dimension of in_features
//! dx = dy · weight     the rhs has in_features columns, and an inner dimension of out_features
//! ```
//!
//! A packed rhs is `[panels, steps, words_per_step]`, and `GemmPanelLayout` says what a step holds.
//! Only the forward pass's rhs is stored. The backward pass transposes a slab of it at a time, which
//! costs about as much as multiplying it by a few rows.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::gemm::{Gemm, GemmLhs, GemmRhs};
use super::microkernel::{GemmPanelLayout, Microkernel};
use super::panel::Square;
use super::rowwise;
use crate::model::backend::cpu::support::buffer::AlignedBuffer;
use crate::model::backend::cpu::support::isa::{LANES, prefetch, vectorised};
use crate::model::backend::cpu::support::matrix::Matrix;
use crate::model::backend::cpu::support::threads::{ParForEach, nth_part};

/// A slab is about this many words, so that it stays in the L3 cache.
const SLAB_WORDS: usize = 1 << 20;
/// A slab has at least about this many panels, so that the output is not added to too often.
const MIN_SLAB_PANELS: usize = 48;

/// The weight of a linear layer or an embedding table, padded with zeros to whole squares.
pub struct PackedWeight {
    microkernel: &'static Microkernel,
    pub out_features: usize,
    in_features: usize,
    buffer: AlignedBuffer,
}

impl PackedWeight {
    /// Packs a weight a panel at a time. `read_rows` returns a range of its rows, in f32.
    pub fn new<E: Send>(
        microkernel: &'static Microkernel,
        (out_features, in_features): (usize, usize),
        read_rows: impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync,
    ) -> Result<Self, E> {
        let layout = microkernel.format;
        let panel_words = panel_steps(layout, in_features) * layout.words_per_step();
        let total_words = out_features.div_ceil(LANES) * panel_words;
        let mut buffer = AlignedBuffer::zeroed(total_words);
        let panels = buffer.floats_mut()[..total_words].par_chunks_mut(panel_words);
        panels.enumerate().try_for_each(|(panel, words)| {
            let rows = read_rows(panel * LANES..out_features.min((panel + 1) * LANES))?;
            vectorised(
                #[inline(always)]
                || pack_panel(layout, &rows, in_features, cast_slice_mut(words)),
            );
            Ok(())
        })?;
        Ok(Self { microkernel, out_features, in_features, buffer })
    }

    #[inline(always)]
    fn panel(&self, panel: usize) -> &[u32] {
        let layout = self.microkernel.format;
        let words = panel_steps(layout, self.in_features) * layout.words_per_step();
        &cast_slice(self.buffer.floats())[panel * words..][..words]
    }

    /// Unpacks the weight's rows at `indices`, which is an embedding lookup.
    pub fn select_rows(&self, indices: &[u32]) -> Matrix {
        Matrix::scratch(indices.len(), self.in_features).update_rows(|index, row| {
            let column = indices[index] as usize;
            let panel = self.panel(column / LANES);
            for (k, value) in row.iter_mut().enumerate() {
                *value = self.microkernel.format.read_value(panel, k, column % LANES);
            }
        })
    }

    /// Adds `x · weightᵀ` to the output of each weight, or overwrites the outputs unless
    /// `accumulates`. The weights must have one precision.
    pub fn forward(x: &Matrix, weights: &[&Self], outputs: &mut [Matrix], accumulates: bool) {
        let microkernel = weights[0].microkernel;
        let layout = microkernel.format;
        let paired = to_pairs_if_needed(microkernel, x);
        let lhs = GemmLhs::from_matrix(paired.as_ref().unwrap_or(x));
        let gemms = weights.iter().zip(outputs).map(|(weight, out)| {
            assert!(x.columns() == weight.in_features && weight.microkernel.format == layout);
            let rhs = GemmRhs::packed(
                weight.buffer.floats(),
                weight.out_features.div_ceil(LANES),
                panel_steps(layout, weight.in_features),
                layout.words_per_step(),
            );
            Gemm::into_matrix(microkernel, lhs, rhs, out).accumulating_if(accumulates)
        });
        Gemm::run_in_parallel(&gemms.collect::<Vec<_>>());
    }

    /// Returns `add_to + dy · weight`.
    pub fn backward(&self, dy: &Matrix, add_to: Option<Matrix>) -> Matrix {
        assert_eq!(dy.columns(), self.out_features);
        let layout = self.microkernel.format;
        let paired = to_pairs_if_needed(self.microkernel, dy);
        let dy = paired.as_ref().unwrap_or(dy);
        let accumulates = add_to.is_some();
        let mut dx = add_to.unwrap_or_else(|| Matrix::scratch(dy.rows(), self.in_features));

        // Slabs are cut between pairs of panels, so that each has a multiple of 16 steps.
        let panels = self.out_features.div_ceil(LANES);
        let slabs = panels.div_ceil((SLAB_WORDS / self.panel(0).len()).max(MIN_SLAB_PANELS));
        for slab in 0..slabs {
            let pairs = nth_part(panels.div_ceil(2), slabs, slab);
            let slab_panels = 2 * pairs.start..panels.min(2 * pairs.end);
            let first_step = layout.steps(slab_panels.start * LANES);
            let steps = panel_steps(layout, slab_panels.len() * LANES);
            let transposed = self.transpose(slab_panels, steps);
            let lhs = GemmLhs::from_matrix(dy)
                .slice_steps(first_step..dy.columns().min(first_step + steps));
            let rhs = GemmRhs::packed(
                transposed.data(),
                transposed.rows(),
                steps,
                layout.words_per_step(),
            );
            Gemm::into_matrix(self.microkernel, lhs, rhs, &mut dx)
                .accumulating_if(accumulates || slab > 0)
                .run_parallel();
        }
        dx
    }

    /// Returns the transpose of these `panels`, with one of its own panels of `steps` in each row.
    fn transpose(&self, panels: Range<usize>, steps: usize) -> Matrix {
        let layout = self.microkernel.format;
        let square_words = layout.words_per_square();
        let mut transposed =
            Matrix::scratch(self.in_features.div_ceil(LANES), steps * layout.words_per_step());
        // A task takes several squares from each panel, so that it reads whole pages.
        let stride = transposed.stride();
        let tasks = transposed.data_mut().par_chunks_mut(8 * stride).enumerate();
        tasks.par_for_each(|(task, out)| {
            let out: &mut [u32] = cast_slice_mut(out);
            vectorised(
                #[inline(always)]
                || {
                    for (index, panel) in panels.clone().enumerate() {
                        let squares = self.panel(panel).chunks_exact(square_words).skip(8 * task);
                        for (square, out) in squares.zip(out.chunks_exact_mut(stride)) {
                            let ahead = square.as_ptr().wrapping_add(2 * self.panel(0).len());
                            for word in (0..square_words).step_by(LANES) {
                                prefetch(ahead.wrapping_add(word));
                            }
                            let out = &mut out[index * square_words..][..square_words];
                            layout.transpose_square(square, out);
                        }
                    }
                },
            );
            for out in out.chunks_exact_mut(stride) {
                out[panels.len() * square_words..].fill(0);
            }
        });
        transposed
    }
}

/// Returns the steps of a stored panel, which hold whole squares and whole AMX registers.
#[inline(always)]
fn panel_steps(layout: GemmPanelLayout, inner_dim: usize) -> usize {
    layout.steps(inner_dim).next_multiple_of(LANES)
}

/// Writes up to 16 `rows` of a weight as the columns of a panel.
#[inline(always)]
fn pack_panel(layout: GemmPanelLayout, rows: &[f32], in_features: usize, panel: &mut [u32]) {
    let squares = panel.chunks_exact_mut(layout.words_per_square());
    for (first, words) in (0..in_features).step_by(LANES).zip(squares) {
        let mut by_row: Square = [[0.0; LANES]; LANES];
        for (values, row) in by_row.iter_mut().zip(rows.chunks_exact(in_features)) {
            match row[first..].first_chunk() {
                Some(whole) => *values = *whole,
                None => values[..in_features - first].copy_from_slice(&row[first..]),
            }
        }
        let mut by_k: Square = [[0.0; LANES]; LANES];
        GemmPanelLayout::F32.transpose_square(cast_slice(&by_row), cast_slice_mut(&mut by_k));
        layout.write_square(&by_k, words);
    }
}

/// Packs activations as the lhs of `GemmPanelLayout::Bf16Pairs`, if the microkernel has that layout.
fn to_pairs_if_needed(microkernel: &Microkernel, x: &Matrix) -> Option<Matrix> {
    (microkernel.format == GemmPanelLayout::Bf16Pairs).then(|| {
        let steps = x.columns().div_ceil(2).next_multiple_of(microkernel.step_multiple);
        Matrix::scratch(x.rows(), steps)
            .update_rows(|index, words| rowwise::to_bf16_pairs(words, x.row(index)))
    })
}
