//! Quantises a weight matrix, and stores it as blocks.
//!
//! ```text
//! blocks   [panels, blocks_per_panel]   a panel is 32 rows of the weight, which are columns of a block
//! ```

use std::ops::Range;

use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use rayon::prelude::*;

use super::block::{BLOCK, Int8Block, ZERO_POINT};
use super::int4::Int4Block;
use super::quantize::{largest_factor, multiply, to_integer};
use super::{GROUP, PADDING, column_scales, hadamard};
use crate::model::backend::cpu::support::buffer::AlignedBuffer;
use crate::model::backend::cpu::support::isa::vectorised;
use crate::model::backend::cpu::support::matrix::Matrix;

/// This is `√i16::MAX`, so weights and activations get equal shares of a half block's range.
const TARGET_NORM: f32 = 181.0;

#[derive(Clone, Copy, PartialEq)]
pub enum WeightBits {
    Int8,
    Int4,
}

/// An `[out_features, in_features]` weight, rotated and rounded.
pub struct QuantizedWeight {
    pub out_features: usize,
    pub in_features: usize,
    /// The value of one integer step, for each row and for the rows of padding.
    pub row_scales: Vec<f32>,
    /// An int4 weight's scale for each column. An int8 weight has none.
    pub column_scales: Vec<f32>,
    /// The largest norm of a half block.
    pub(super) forward_norm: f32,
    /// The largest norm of a half block after transposing.
    pub(super) backward_norm: f32,
    pub(super) bits: WeightBits,
    buffer: AlignedBuffer,
}

/// A weight's integers in plain order, for another back end. Rows are `padded_in_features` long.
pub enum RowMajorCodes {
    /// Each byte is `w + ZERO_POINT`.
    Int8(Vec<u8>),
    /// A byte of `codes` has two, the first in its low half. `w + ZERO_POINT` is `min + scale * code`,
    /// with a min and a scale for every `BLOCK` codes.
    Int4 { codes: Vec<u8>, mins: Vec<u8>, scales: Vec<u8> },
}

impl WeightBits {
    pub(super) fn block_bytes(self) -> usize {
        match self {
            Self::Int8 => size_of::<Int8Block>(),
            Self::Int4 => size_of::<Int4Block>(),
        }
    }
}

impl QuantizedWeight {
    /// Quantises a weight a panel at a time. `read_rows` returns a range of its rows, in f32.
    pub fn new<E: Send>(
        bits: WeightBits,
        (out_features, in_features): (usize, usize),
        read_rows: impl Fn(Range<usize>) -> Result<Vec<f32>, E> + Sync,
    ) -> Result<Self, E> {
        let width = in_features.next_multiple_of(PADDING);
        let column_scales = match bits {
            WeightBits::Int8 => vec![],
            WeightBits::Int4 => column_scales::estimate((out_features, in_features), &read_rows)?,
        };
        let inv_column_scales = Vec::from_iter(column_scales.iter().map(|scale| scale.recip()));
        let mut row_scales = vec![0.0; out_features.next_multiple_of(PADDING)];
        let panel_words = width / BLOCK * bits.block_bytes() / size_of::<f32>();
        let mut buffer = AlignedBuffer::zeroed(row_scales.len() / BLOCK * panel_words);
        let panels = buffer.floats_mut().par_chunks_mut(panel_words);
        let norms = panels.zip(row_scales.par_chunks_mut(BLOCK)).enumerate();
        let norms = norms.map(|(panel, (words, scales))| {
            let rows = out_features.min(panel * BLOCK)..out_features.min((panel + 1) * BLOCK);
            let source = if rows.is_empty() { vec![] } else { read_rows(rows)? };
            let mut values = Matrix::zeros(BLOCK, width);
            for (index, row) in source.chunks_exact(in_features).enumerate() {
                values.row_mut(index)[..in_features].copy_from_slice(row);
                multiply(values.row_mut(index), &inv_column_scales);
            }
            Ok(vectorised(
                #[inline(always)]
                || quantize_panel(bits, &mut values, scales, cast_slice_mut(words)),
            ))
        });
        let [forward_norm, backward_norm] = norms
            .try_reduce(|| [1, 1], |a, b| Ok([a[0].max(b[0]), a[1].max(b[1])]))?
            .map(|square| (square.max(1) as f32).sqrt());
        Ok(Self {
            out_features,
            in_features,
            row_scales,
            column_scales,
            forward_norm,
            backward_norm,
            bits,
            buffer,
        })
    }

    pub fn padded_in_features(&self) -> usize {
        self.in_features.next_multiple_of(PADDING)
    }

    pub(super) fn panels(&self) -> usize {
        self.row_scales.len() / BLOCK
    }

    pub(super) fn blocks_per_panel(&self) -> usize {
        self.padded_in_features() / BLOCK
    }

    /// Returns all blocks, as `Int8Block` or `Int4Block` according to `bits`.
    #[inline(always)]
    pub(super) fn bytes(&self) -> &[u8] {
        let len = self.panels() * self.blocks_per_panel() * self.bits.block_bytes();
        &cast_slice(self.buffer.floats())[..len]
    }

    /// Returns the blocks of the panel that holds `row`.
    fn panel_of<Block: bytemuck::Pod>(&self, row: usize) -> &[Block] {
        let len = self.blocks_per_panel();
        &cast_slice(self.bytes())[row / BLOCK * len..][..len]
    }

    /// Returns `w + ZERO_POINT` for each value of a padded row.
    fn row_bytes(&self, row: usize) -> Vec<u8> {
        let column = row % BLOCK;
        match self.bits {
            WeightBits::Int8 => (self.panel_of::<Int8Block>(row).iter())
                .flat_map(|block| (0..BLOCK).map(move |k| block.get(column, k)))
                .collect(),
            WeightBits::Int4 => (self.panel_of::<Int4Block>(row).iter())
                .flat_map(|block| {
                    let (min, scale) = (block.mins[column], block.scales[column]);
                    (0..BLOCK).map(move |k| min + scale * block.code(column, k))
                })
                .collect(),
        }
    }

    /// Dequantises the weight's rows at `indices`, which is an embedding lookup.
    pub fn select_rows(&self, indices: &[u32]) -> Matrix {
        Matrix::scratch(indices.len(), self.in_features).update_rows(|index, out| {
            let row = indices[index] as usize;
            let dequantize =
                |byte: u8| (f32::from(byte) - f32::from(ZERO_POINT)) * self.row_scales[row];
            let mut values: Vec<f32> = self.row_bytes(row).into_iter().map(dequantize).collect();
            values.chunks_mut(GROUP).for_each(hadamard::unrotate);
            multiply(&mut values, &self.column_scales);
            out.copy_from_slice(&values[..self.in_features]);
        })
    }

    pub fn to_row_major(&self) -> RowMajorCodes {
        let rows = 0..self.out_features;
        if self.bits == WeightBits::Int8 {
            return RowMajorCodes::Int8(rows.flat_map(|row| self.row_bytes(row)).collect());
        }
        let (mut codes, mut mins, mut scales) = (vec![], vec![], vec![]);
        for row in rows {
            let column = row % BLOCK;
            for block in self.panel_of::<Int4Block>(row) {
                let pair = |k| block.code(column, k) | block.code(column, k + 1) << 4;
                codes.extend((0..BLOCK).step_by(2).map(pair));
                mins.push(block.mins[column]);
                scales.push(block.scales[column]);
            }
        }
        RowMajorCodes::Int4 { codes, mins, scales }
    }
}

/// Rotates and rounds 32 rows into `out`. Returns the largest squared norm of a half block, before
/// and after transposing.
#[inline(always)]
fn quantize_panel(
    bits: WeightBits,
    values: &mut Matrix,
    scales: &mut [f32],
    out: &mut [u8],
) -> [i32; 2] {
    for (index, scale) in scales.iter_mut().enumerate() {
        let row = values.row_mut(index);
        for group in row.chunks_mut(GROUP) {
            hadamard::rotate(group);
        }
        let factor = largest_factor(row, TARGET_NORM, f32::INFINITY);
        for value in row {
            *value *= factor;
        }
        // A scale near zero would make subnormal numbers, which are slow.
        *scale = if factor > 1e30 { 0.0 } else { factor.recip() };
    }
    let mut norms = [0; 2];
    let mut block = Int8Block::zeroed();
    let mut transposed = Int8Block::zeroed();
    let (stride, values) = (values.stride(), values.data());
    for (index, out) in out.chunks_exact_mut(bits.block_bytes()).enumerate() {
        let row = |column: usize| &values[column * stride + index * BLOCK..][..BLOCK];
        if bits == WeightBits::Int8 {
            for column in 0..BLOCK {
                let mut bytes = [0; BLOCK];
                for (byte, &value) in bytes.iter_mut().zip(row(column)) {
                    *byte = to_integer(value) as u8 ^ ZERO_POINT;
                }
                for (step, bytes) in block.0.iter_mut().zip(bytes.as_chunks().0) {
                    step[column] = *bytes;
                }
            }
            out.copy_from_slice(bytemuck::bytes_of(&block));
        } else {
            let mut by_k = [[0.0; BLOCK]; BLOCK];
            for column in 0..BLOCK {
                for (values, &value) in by_k.iter_mut().zip(row(column)) {
                    values[column] = value;
                }
            }
            let compressed = Int4Block::new(&by_k);
            compressed.expand_into(&mut block);
            out.copy_from_slice(bytemuck::bytes_of(&compressed));
        }
        block.transpose_into(&mut transposed);
        norms = [norms[0].max(block.max_square_norm()), norms[1].max(transposed.max_square_norm())];
    }
    norms
}
