//! Emulates the AVX-512 BF16 microkernel in plain arithmetic, so that any CPU can test its packing
//! and tile shapes.

// Each function here is one read or write under the safety contract of `SimdOps`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::array::from_fn;

use super::{GemmPanelLayout, Microkernel, SimdOps, compute_tile, microkernel};
use crate::model::backend::cpu::support::isa::LANES;

pub static EMULATED_BF16: Microkernel =
    microkernel!(Bf16Pairs, compute_tile, EmulatedBf16Ops, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);

/// Operations on `Bf16Pairs`, with the `vdpbf16ps` dot product written out.
struct EmulatedBf16Ops;

impl SimdOps for EmulatedBf16Ops {
    type Sums = [f32; LANES];
    type Lhs = u32;
    type Rhs = [u32; LANES];

    unsafe fn load(from: *const f32) -> Self::Sums {
        *from.cast()
    }

    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        *to.cast() = sums;
    }

    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|lane| a[lane] + b[lane])
    }

    unsafe fn load_lhs(from: *const f32) -> u32 {
        *from.cast()
    }

    unsafe fn load_rhs(from: *const f32) -> Self::Rhs {
        *from.cast()
    }

    unsafe fn multiply_add(lhs: u32, rhs: Self::Rhs, sums: Self::Sums) -> Self::Sums {
        let high = |word: u32| f32::from_bits(word & 0xffff_0000);
        let low = |word: u32| f32::from_bits(word << 16);
        from_fn(|lane| sums[lane] + high(lhs) * high(rhs[lane]) + low(lhs) * low(rhs[lane]))
    }
}
