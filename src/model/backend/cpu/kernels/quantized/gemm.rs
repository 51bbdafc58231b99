//! Integer matrix products of any size, cut into tiles for the microkernel and shared among threads.
//!
//! A task computes 32 columns of the output for a block of rows. It takes one group of the inner
//! index at a time: 8 KB of weights, which stay in the L1 cache for all of its rows. They are
//! expanded from int4, or transposed for the backward pass, just before they are used.

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice};
use rayon::prelude::*;

use super::activations::{BLOCKS_PER_GROUP, QuantizedRows};
use super::block::{BLOCK, Int8Block};
use super::int4::Int4Block;
use super::microkernel::{Int8Microkernel, Prefetch, RowSums};
use super::quantize::multiply;
use super::weight::{QuantizedWeight, WeightBits};
use super::{GROUP, hadamard};
use crate::model::backend::cpu::support::isa::vectorised;
use crate::model::backend::cpu::support::matrix::{Matrix, SharedOutput};
use crate::model::backend::cpu::support::threads::{ParForEach, nth_part};

/// The most rows of a task. More would leave the L2 cache, and fewer would expand weights too often.
const BLOCK_ROWS: usize = 192;
/// The least work, as rows × blocks, that is worth a task of its own.
const MIN_TASK_WORK: usize = 512;

/// Adds `x · weightᵀ` to the output of each weight, or overwrites the outputs unless `accumulates`.
pub fn forward(
    microkernel: &Int8Microkernel,
    x: &Matrix,
    weights: &[&QuantizedWeight],
    outputs: &mut [Matrix],
    accumulates: bool,
) {
    // Weights that have their own column scales cannot share their input.
    let column_scales = &weights[0].column_scales;
    if weights.len() > 1 && weights.iter().any(|weight| !weight.column_scales.is_empty()) {
        for (&weight, out) in weights.iter().zip(outputs.chunks_mut(1)) {
            forward(microkernel, x, &[weight], out, accumulates);
        }
        return;
    }
    let norm = weights.iter().map(|weight| weight.forward_norm).fold(1.0, f32::max);
    let lhs = QuantizedRows::new(x, norm, |group, first| {
        vectorised(
            #[inline(always)]
            || {
                multiply(group, column_scales.get(first..).unwrap_or_default());
                hadamard::rotate(group);
            },
        )
    });
    let products = weights.iter().zip(outputs).map(|(&weight, out)| {
        assert_eq!(x.columns(), weight.in_features);
        Product { weight, is_transposed: false, out: SharedOutput::new(out), accumulates }
    });
    run(microkernel, &lhs, &products.collect::<Vec<_>>());
}

/// Returns `add_to + dy · weight`.
pub fn backward(
    microkernel: &Int8Microkernel,
    dy: &Matrix,
    weight: &QuantizedWeight,
    add_to: Option<Matrix>,
) -> Matrix {
    assert_eq!(dy.columns(), weight.out_features);
    let lhs = QuantizedRows::new(dy, weight.backward_norm, |group, first| {
        multiply(group, &weight.row_scales[first..]);
    });
    let mut rotated = Matrix::scratch(dy.rows(), weight.padded_in_features());
    let out = SharedOutput::new(&mut rotated);
    run(microkernel, &lhs, &[Product { weight, is_transposed: true, out, accumulates: false }]);

    let accumulates = add_to.is_some();
    let mut dx = add_to.unwrap_or_else(|| Matrix::scratch(dy.rows(), weight.in_features));
    dx.par_rows_mut().zip(rotated.par_rows_mut()).par_for_each(|(dx, rotated)| {
        vectorised(
            #[inline(always)]
            || {
                for group in rotated.chunks_mut(GROUP) {
                    hadamard::unrotate(group);
                }
                multiply(rotated, &weight.column_scales);
                for (dx, value) in dx.iter_mut().zip(rotated) {
                    *dx = if accumulates { *dx + *value } else { *value };
                }
            },
        )
    });
    dx
}

/// The right operand and the output of one product.
struct Product<'a> {
    weight: &'a QuantizedWeight,
    is_transposed: bool,
    out: SharedOutput<'a>,
    accumulates: bool,
}

/// Runs products of one left operand in a single parallel loop.
fn run(microkernel: &Int8Microkernel, lhs: &QuantizedRows, products: &[Product]) {
    let row_blocks = lhs.rows().div_ceil(BLOCK_ROWS);
    let mut tasks = vec![];
    for row_block in 0..row_blocks {
        let rows = nth_part(lhs.rows(), row_blocks, row_block);
        for product in products {
            let panels = product.out.columns().div_ceil(BLOCK);
            let parts = (rows.len() * panels * product.inner_blocks() / MIN_TASK_WORK)
                .min(16 * rayon::current_num_threads())
                .clamp(1, panels);
            tasks.extend(
                (0..parts).map(|part| (product, rows.clone(), nth_part(panels, parts, part))),
            );
        }
    }
    tasks.par_iter().par_for_each(|(product, rows, panels)| {
        vectorised(
            #[inline(always)]
            || product.compute(microkernel, lhs, rows.clone(), panels.clone()),
        )
    });
}

impl Product<'_> {
    /// Returns the number of blocks along the inner index.
    fn inner_blocks(&self) -> usize {
        if self.is_transposed { self.weight.panels() } else { self.weight.blocks_per_panel() }
    }

    /// Returns where the weight stores a panel's block at `inner`.
    #[inline(always)]
    fn block_index(&self, panel: usize, inner: usize) -> usize {
        let (outer, inner) = if self.is_transposed { (inner, panel) } else { (panel, inner) };
        outer * self.weight.blocks_per_panel() + inner
    }

    #[inline(always)]
    fn compute(
        &self,
        microkernel: &Int8Microkernel,
        lhs: &QuantizedRows,
        rows: Range<usize>,
        panels: Range<usize>,
    ) {
        let mut sums = Matrix::scratch(rows.len(), BLOCK);
        let sums: &mut [RowSums] = bytemuck::cast_slice_mut(sums.data_mut());
        let mut buffer =
            Matrix::scratch(BLOCKS_PER_GROUP, size_of::<Int8Block>() / size_of::<f32>());
        let buffer = bytemuck::cast_slice_mut(buffer.data_mut());
        let inner_blocks = self.inner_blocks();
        for panel in panels {
            sums.fill([0.0; BLOCK]);
            for first in (0..inner_blocks).step_by(BLOCKS_PER_GROUP) {
                let inner = first..inner_blocks.min(first + BLOCKS_PER_GROUP);
                let prefetch = if inner.end < inner_blocks {
                    self.prefetch(panel, inner.end)
                } else {
                    self.prefetch(panel + 1, 0)
                };
                let rhs = self.int8_blocks(panel, inner, buffer);
                let lhs = &lhs.group(first / BLOCKS_PER_GROUP)[rows.clone()];
                microkernel.accumulate(lhs, rhs, sums, prefetch);
            }
            self.write(sums, rows.start, panel);
        }
    }

    /// Describes the group of a panel's blocks that starts at `inner`.
    #[inline(always)]
    fn prefetch(&self, panel: usize, inner: usize) -> Prefetch {
        let block_bytes = self.weight.bits.block_bytes();
        let first = self.block_index(panel, inner);
        Prefetch {
            address: self.weight.bytes().as_ptr().wrapping_add(first * block_bytes),
            block_stride: (self.block_index(panel, inner + 1) - first) * block_bytes,
            lines: block_bytes / 64,
        }
    }

    /// Returns a panel's blocks at `inner` as the microkernel reads them, in `buffer` if need be.
    #[inline(always)]
    fn int8_blocks<'b>(
        &'b self,
        panel: usize,
        inner: Range<usize>,
        buffer: &'b mut [Int8Block],
    ) -> &'b [Int8Block] {
        let bytes = self.weight.bytes();
        let buffer = &mut buffer[..inner.len()];
        let first = self.block_index(panel, inner.start);
        let indices = inner.map(|inner| self.block_index(panel, inner));
        match (self.weight.bits, self.is_transposed) {
            (WeightBits::Int8, false) => return &cast_slice(bytes)[first..][..buffer.len()],
            (WeightBits::Int8, true) => {
                for (out, index) in buffer.iter_mut().zip(indices) {
                    cast_slice::<_, Int8Block>(bytes)[index].transpose_into(out);
                }
            }
            (WeightBits::Int4, false) => {
                for (out, index) in buffer.iter_mut().zip(indices) {
                    cast_slice::<_, Int4Block>(bytes)[index].expand_into(out);
                }
            }
            (WeightBits::Int4, true) => {
                let mut expanded = Int8Block::zeroed();
                for (out, index) in buffer.iter_mut().zip(indices) {
                    cast_slice::<_, Int4Block>(bytes)[index].expand_into(&mut expanded);
                    expanded.transpose_into(out);
                }
            }
        }
        buffer
    }

    /// Writes a panel's sums to the output. The backward pass has already applied the row scales.
    #[inline(always)]
    fn write(&self, sums: &[RowSums], first_row: usize, panel: usize) {
        let columns = panel * BLOCK..self.out.columns().min((panel + 1) * BLOCK);
        let scales = if self.is_transposed {
            &[1.0; BLOCK]
        } else {
            &self.weight.row_scales[columns.clone()]
        };
        for (row, sums) in (first_row..).zip(sums) {
            // SAFETY: `run` gives these rows of this panel to one task only.
            let out = unsafe { self.out.part_of_row(row, columns.clone()) };
            for ((out, sum), scale) in out.iter_mut().zip(sums).zip(scales) {
                *out = if self.accumulates { *out + sum * scale } else { sum * scale };
            }
        }
    }
}
