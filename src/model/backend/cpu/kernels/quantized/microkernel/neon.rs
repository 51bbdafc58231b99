//! The integer microkernel in NEON's dot product.

// Each function here is a few instructions under the safety contract of `TileFn` or of `DotOps`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::activations::QuantizedGroup;
use super::super::block::{Int8Block, ZERO_POINT};
use super::dot::{DotOps, dot_tile, tiles};
use super::{Int8Microkernel, Prefetch, RowSums};

pub static NEON_DOT: Int8Microkernel =
    Int8Microkernel { tiles: &tiles!(tile_neon, NeonOps, [1 8] [2 8] [3 4] [4 4] [5 4]) };

#[target_feature(enable = "dotprod")]
unsafe fn tile_neon<D: DotOps, const ROWS: usize, const VECTORS: usize>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    dot_tile::<D, ROWS, VECTORS>(lhs, rhs, sums, prefetch);
}

struct NeonOps;

impl DotOps for NeonOps {
    type Sums = int32x4_t;
    type Weights = uint8x16_t;
    const IS_SIGNED: bool = true;

    #[inline(always)]
    unsafe fn load(step: &[[u8; 4]]) -> uint8x16_t {
        veorq_u8(vld1q_u8(step[..4].as_ptr().cast()), vdupq_n_u8(ZERO_POINT))
    }

    #[inline(always)]
    unsafe fn dot(sums: int32x4_t, weights: uint8x16_t, values: [i8; 4]) -> int32x4_t {
        sdot(sums, weights, vdupq_n_s32(bytemuck::cast(values)))
    }
}

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "dotprod")]
unsafe fn sdot(mut sums: int32x4_t, weights: uint8x16_t, values: int32x4_t) -> int32x4_t {
    asm!(
        "sdot {sums:v}.4s, {weights:v}.16b, {values:v}.16b",
        sums = inout(vreg) sums,
        weights = in(vreg) weights,
        values = in(vreg) values,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}
