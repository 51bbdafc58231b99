//! Rounds activations or their gradients to int8, as the left operand of an integer product.

use std::num::Wrapping;

use bytemuck::{Pod, Zeroable};

use super::block::{BLOCK, ZERO_POINT};
use super::quantize::{largest_factor, sum_halves, to_integer};
use super::{GROUP, PADDING};
use crate::model::backend::cpu::support::isa::vectorised;
use crate::model::backend::cpu::support::matrix::Matrix;

pub const BLOCKS_PER_GROUP: usize = GROUP / BLOCK;

/// AVX2 multiplies a pair of values by two bytes of up to 255, and saturates the sum at 16 bits.
/// Rounding may add one to this.
const MAX_PAIR_SUM: f32 = 127.0;
/// Rounding 16 values by a half each adds at most 2 to their norm. The rest covers float error.
const NORM_MARGIN: f32 = 2.1;

/// One group of one row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct QuantizedGroup {
    pub values: [[i8; BLOCK]; BLOCKS_PER_GROUP],
    /// What takes the weights' zero point out of each half block's sum, modulo 2¹⁶.
    pub half_block_offsets: [[i16; 2]; BLOCKS_PER_GROUP],
    /// What takes the weights' zero point out of the whole group's sum.
    pub offset: i32,
    pub scale: f32,
    padding: [u32; 6],
}

/// `[groups, rows]` of `QuantizedGroup`, so that a tile's rows lie side by side.
pub struct QuantizedRows {
    rows: usize,
    /// A matrix with a `QuantizedGroup` in each row, so that its buffer is recycled.
    groups: Matrix,
}

impl QuantizedRows {
    /// Rounds `x` for weights whose half blocks have a norm of at most `weight_norm`. Each group is
    /// first padded with zeros and passed to `prepare`, with the index of its first column.
    pub fn new(x: &Matrix, weight_norm: f32, prepare: impl Fn(&mut [f32], usize) + Sync) -> Self {
        let rows = x.rows();
        let max_norm = f32::from(i16::MAX) / weight_norm - NORM_MARGIN;
        let words = size_of::<QuantizedGroup>() / size_of::<f32>();
        let groups = Matrix::scratch(x.columns().div_ceil(GROUP) * rows, words);
        let groups = groups.update_rows(|index, words| {
            let first = index / rows * GROUP;
            let row = x.row(index % rows);
            let source = &row[first..row.len().min(first + GROUP)];
            let mut values = [0.0; GROUP];
            values[..source.len()].copy_from_slice(source);
            prepare(&mut values[..source.len().next_multiple_of(PADDING)], first);
            vectorised(
                #[inline(always)]
                || quantize(&values, max_norm, &mut bytemuck::cast_slice_mut(words)[0]),
            );
        });
        Self { rows, groups }
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Returns one group of every row.
    pub fn group(&self, group: usize) -> &[QuantizedGroup] {
        &bytemuck::cast_slice(self.groups.data())[group * self.rows..][..self.rows]
    }
}

#[inline(always)]
fn quantize(values: &[f32; GROUP], max_norm: f32, out: &mut QuantizedGroup) {
    let factor = largest_factor(values, max_norm, MAX_PAIR_SUM);
    let mut integers = [0; GROUP];
    for (integer, value) in integers.iter_mut().zip(values) {
        *integer = to_integer(value * factor);
    }
    for (byte, &integer) in out.values.as_flattened_mut().iter_mut().zip(&integers) {
        *byte = integer as i8;
    }
    let offset = |sum: Wrapping<i32>| sum.0.wrapping_mul(-i32::from(ZERO_POINT));
    out.scale = factor.recip();
    out.offset = 0;
    for (offsets, block) in out.half_block_offsets.iter_mut().zip(integers.as_chunks::<BLOCK>().0) {
        let [first, second] = sum_halves(block, Wrapping);
        *offsets = [offset(first) as i16, offset(second) as i16];
        out.offset = out.offset.wrapping_add(offset(first + second));
    }
}
