//! The microkernel's operations on plain arrays, for any CPU.
//!
//! The compiler vectorises them: to NEON on Arm, and to SSE2 on an x86-64 without AVX2.

use std::array::from_fn;

use super::{GemmPanelLayout, Microkernel, SimdOps, compute_tile, microkernel};
use crate::model::backend::cpu::support::isa::LANES;

pub static PLAIN_F32: Microkernel =
    microkernel!(F32, compute_tile, PlainOps<false>, [1 2 3 4], [1]);
pub static PLAIN_BF16: Microkernel =
    microkernel!(Bf16Columns, compute_tile, PlainOps<true>, [1 2 3 4], [1]);

/// Operations without intrinsics. `rhs` is in `Bf16Columns` if `BF16` is set, and otherwise in f32.
struct PlainOps<const BF16: bool>;

impl<const BF16: bool> SimdOps for PlainOps<BF16> {
    type Sums = [f32; LANES];
    type Lhs = f32;
    type Rhs = [f32; LANES];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        // SAFETY: `SimdOps` requires the caller to pass a valid pointer.
        unsafe { from.cast::<Self::Sums>().read() }
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        // SAFETY: `SimdOps` requires the caller to pass a valid pointer.
        unsafe { to.cast::<Self::Sums>().write(sums) }
    }

    #[inline(always)]
    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|lane| a[lane] + b[lane])
    }

    #[inline(always)]
    unsafe fn load_lhs(from: *const f32) -> f32 {
        // SAFETY: `SimdOps` requires the caller to pass a valid pointer.
        unsafe { *from }
    }

    #[inline(always)]
    unsafe fn load_rhs(from: *const f32) -> Self::Rhs {
        if !BF16 {
            // SAFETY: `SimdOps` requires the caller to pass a valid pointer.
            return unsafe { Self::load(from) };
        }
        // SAFETY: `SimdOps` requires the caller to pass a valid pointer.
        let words = unsafe { from.cast::<[u32; LANES / 2]>().read() };
        from_fn(|lane| {
            f32::from_bits(if lane < 8 { words[lane] << 16 } else { words[lane - 8] & 0xffff_0000 })
        })
    }

    #[inline(always)]
    unsafe fn multiply_add(lhs: f32, rhs: Self::Rhs, sums: Self::Sums) -> Self::Sums {
        // Without an FMA instruction, `mul_add` is a slow library call.
        if cfg!(target_arch = "aarch64") {
            from_fn(|lane| lhs.mul_add(rhs[lane], sums[lane]))
        } else {
            from_fn(|lane| lhs * rhs[lane] + sums[lane])
        }
    }
}
