//! AVX-512 BF16's dot product in plain arithmetic, so that any CPU can test that kernel's packing and
//! tile shapes.

// Each function here is one read or write under the contract of `Lanes`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::array::from_fn;

use super::matrix::LANES;
use super::tile::{Format, Kernel, Lanes, compute, kernel};

pub static EMULATED_BF16: Kernel =
    kernel!(Bf16Pairs, compute, Pairs, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);

struct Pairs;

impl Lanes for Pairs {
    type Sums = [f32; LANES];
    type Left = u32;
    type Right = [u32; LANES];

    unsafe fn load(from: *const f32) -> Self::Sums {
        *from.cast()
    }

    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        *to.cast() = sums;
    }

    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums {
        from_fn(|lane| a[lane] + b[lane])
    }

    unsafe fn left(from: *const f32) -> u32 {
        *from.cast()
    }

    unsafe fn right(from: *const f32) -> Self::Right {
        *from.cast()
    }

    unsafe fn multiply_add(left: u32, right: Self::Right, sums: Self::Sums) -> Self::Sums {
        let high = |word: u32| f32::from_bits(word & 0xffff_0000);
        let low = |word: u32| f32::from_bits(word << 16);
        from_fn(|lane| sums[lane] + high(left) * high(right[lane]) + low(left) * low(right[lane]))
    }
}
