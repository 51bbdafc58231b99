//! The tile's operations in AVX2 and AVX-512.

// Each function here is a few intrinsics under the contract of `Lanes`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use super::tile::{Format, Kernel, Lanes, Tile, compute, kernel};

pub static AVX2_F32: Kernel = kernel!(F32, avx2, Avx2<false>, [1 2 3 4 5 6], [1 2]);
pub static AVX2_BF16: Kernel = kernel!(Bf16Columns, avx2, Avx2<true>, [1 2 3 4 5 6], [1 2]);
pub static AVX512_F32: Kernel =
    kernel!(F32, avx512, Avx512<F32>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);
pub static AVX512_WIDENED: Kernel =
    kernel!(Bf16Columns, avx512, Avx512<WIDENED>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);
pub static AVX512_BF16: Kernel =
    kernel!(Bf16Pairs, avx512_bf16, Avx512<PAIRS>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);

#[target_feature(enable = "avx2,fma")]
unsafe fn avx2<L: Lanes, const ROWS: usize, const PANELS: usize>(tile: &Tile) {
    compute::<L, ROWS, PANELS>(tile);
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn avx512<L: Lanes, const ROWS: usize, const PANELS: usize>(tile: &Tile) {
    compute::<L, ROWS, PANELS>(tile);
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn avx512_bf16<L: Lanes, const ROWS: usize, const PANELS: usize>(tile: &Tile) {
    compute::<L, ROWS, PANELS>(tile);
}

/// bf16 weights are widened in registers, so activations keep all their precision.
struct Avx2<const BF16: bool>;

impl<const BF16: bool> Lanes for Avx2<BF16> {
    type Sums = [__m256; 2];
    type Left = __m256;
    type Right = [__m256; 2];

    #[inline(always)]
    unsafe fn load(from: *const f32) -> Self::Sums {
        [_mm256_loadu_ps(from), _mm256_loadu_ps(from.add(8))]
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, sums: Self::Sums) {
        _mm256_storeu_ps(to, sums[0]);
        _mm256_storeu_ps(to.add(8), sums[1]);
    }

    #[inline(always)]
    unsafe fn add(a: Self::Sums, b: Self::Sums) -> Self::Sums {
        [_mm256_add_ps(a[0], b[0]), _mm256_add_ps(a[1], b[1])]
    }

    #[inline(always)]
    unsafe fn left(from: *const f32) -> __m256 {
        _mm256_set1_ps(*from)
    }

    #[inline(always)]
    unsafe fn right(from: *const f32) -> Self::Right {
        if !BF16 {
            return Self::load(from);
        }
        let words = _mm256_loadu_si256(from.cast());
        let low = _mm256_slli_epi32::<16>(words);
        let high = _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16));
        [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
    }

    #[inline(always)]
    unsafe fn multiply_add(left: __m256, right: Self::Right, sums: Self::Sums) -> Self::Sums {
        [_mm256_fmadd_ps(left, right[0], sums[0]), _mm256_fmadd_ps(left, right[1], sums[1])]
    }
}

struct Avx512<const FORMAT: u8>;

const F32: u8 = Format::F32 as u8;
/// This gives the very sums of `Avx2`.
const WIDENED: u8 = Format::Bf16Columns as u8;
/// Both sides hold pairs, and one instruction does two steps of the inner index.
const PAIRS: u8 = Format::Bf16Pairs as u8;

impl<const FORMAT: u8> Lanes for Avx512<FORMAT> {
    type Sums = __m512;
    type Left = __m512;
    type Right = __m512;

    #[inline(always)]
    unsafe fn load(from: *const f32) -> __m512 {
        _mm512_loadu_ps(from)
    }

    #[inline(always)]
    unsafe fn store(to: *mut f32, sums: __m512) {
        _mm512_storeu_ps(to, sums);
    }

    #[inline(always)]
    unsafe fn add(a: __m512, b: __m512) -> __m512 {
        _mm512_add_ps(a, b)
    }

    #[inline(always)]
    unsafe fn left(from: *const f32) -> __m512 {
        _mm512_set1_ps(*from)
    }

    #[inline(always)]
    unsafe fn right(from: *const f32) -> __m512 {
        if FORMAT != WIDENED {
            return _mm512_loadu_ps(from);
        }
        // For each f32, the two bytes that it takes from its quarter of the register, above two zeros.
        let picks: [u32; 16] = const {
            let (mut picks, mut lane) = ([0; 16], 0);
            while lane < 16 {
                picks[lane] = 0x0100_8080 + 0x0101_0000 * (lane % 4 * 4 + lane / 8 * 2) as u32;
                lane += 1;
            }
            picks
        };
        let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(_mm512_shuffle_epi8(twice, _mm512_loadu_si512(picks.as_ptr().cast())))
    }

    #[inline(always)]
    unsafe fn multiply_add(left: __m512, right: __m512, sums: __m512) -> __m512 {
        let pairs = std::mem::transmute::<__m512, __m512bh>;
        if FORMAT == PAIRS {
            _mm512_dpbf16_ps(sums, pairs(left), pairs(right))
        } else {
            _mm512_fmadd_ps(left, right, sums)
        }
    }
}
