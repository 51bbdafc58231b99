//! The microkernel's operations in NEON's bf16 dot product.

// Each function here is a few instructions under the safety contract of `SimdOps`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::aarch64::*;
use std::arch::asm;

use super::{GemmPanelLayout, Microkernel, SimdOps, TileArgs, compute_tile, microkernel};

pub static NEON_BF16: Microkernel =
    microkernel!(Bf16Pairs, tile_neon, NeonOps, [1 2 3 4 5 6], [1 2]);

#[target_feature(enable = "bf16")]
unsafe fn tile_neon<S: SimdOps, const ROWS: usize, const PANELS: usize>(tile: &TileArgs) {
    compute_tile::<S, ROWS, PANELS>(tile);
}

/// Both operands hold pairs of bf16, in vectors that are typed as f32.
struct NeonOps;

impl SimdOps for NeonOps {
    type Sums = [float32x4_t; 4];
    type Lhs = float32x4_t;
    type Rhs = [float32x4_t; 4];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        from.cast::<Self::Sums>().read_unaligned()
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        to.cast::<Self::Sums>().write_unaligned(sums);
    }

    #[inline(always)]
    unsafe fn add(mut a: Self::Sums, b: Self::Sums) -> Self::Sums {
        for (a, b) in a.iter_mut().zip(b) {
            *a = vaddq_f32(*a, b);
        }
        a
    }

    #[inline(always)]
    unsafe fn load_lhs(from: *const f32) -> float32x4_t {
        vld1q_dup_f32(from)
    }

    #[inline(always)]
    unsafe fn load_rhs(from: *const f32) -> Self::Rhs {
        Self::load(from)
    }

    #[inline(always)]
    unsafe fn multiply_add(lhs: float32x4_t, rhs: Self::Rhs, mut sums: Self::Sums) -> Self::Sums {
        for (sums, rhs) in sums.iter_mut().zip(rhs) {
            *sums = bfdot(*sums, lhs, rhs);
        }
        sums
    }
}

/// Stable Rust has no intrinsic for this instruction.
#[inline]
#[target_feature(enable = "bf16")]
unsafe fn bfdot(mut sums: float32x4_t, lhs: float32x4_t, rhs: float32x4_t) -> float32x4_t {
    asm!(
        "bfdot {sums:v}.4s, {lhs:v}.8h, {rhs:v}.8h",
        sums = inout(vreg) sums,
        lhs = in(vreg) lhs,
        rhs = in(vreg) rhs,
        options(pure, nomem, nostack, preserves_flags),
    );
    sums
}
