//! The microkernel's operations in AVX2 and AVX-512.

// Each function here is a few intrinsics under the safety contract of `SimdOps`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::x86_64::*;

use super::{GemmPanelLayout, Microkernel, SimdOps, TileArgs, compute_tile, microkernel};

pub static AVX2_F32: Microkernel =
    microkernel!(F32, tile_avx2, Avx2Ops<false>, [1 2 3 4 5 6], [1 2]);
pub static AVX2_BF16: Microkernel =
    microkernel!(Bf16Columns, tile_avx2, Avx2Ops<true>, [1 2 3 4 5 6], [1 2]);
pub static AVX512_F32: Microkernel =
    microkernel!(F32, tile_avx512, Avx512Ops<F32>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);
pub static AVX512_WIDENED: Microkernel = microkernel!(Bf16Columns, tile_avx512, Avx512Ops<WIDENED>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);
pub static AVX512_BF16: Microkernel = microkernel!(Bf16Pairs, tile_avx512_bf16, Avx512Ops<PAIRS>, [1 2 3 4 5 6 7 8], [1 2 3 4 5 6 7 8]);

// These three compile `compute_tile` with an instruction set enabled, and have its safety contract.

#[target_feature(enable = "avx2,fma")]
unsafe fn tile_avx2<S: SimdOps, const ROWS: usize, const PANELS: usize>(tile: &TileArgs) {
    compute_tile::<S, ROWS, PANELS>(tile);
}

#[target_feature(enable = "avx512f,avx512bw")]
unsafe fn tile_avx512<S: SimdOps, const ROWS: usize, const PANELS: usize>(tile: &TileArgs) {
    compute_tile::<S, ROWS, PANELS>(tile);
}

#[target_feature(enable = "avx512f,avx512bf16")]
unsafe fn tile_avx512_bf16<S: SimdOps, const ROWS: usize, const PANELS: usize>(tile: &TileArgs) {
    compute_tile::<S, ROWS, PANELS>(tile);
}

/// AVX2 operations. `rhs` is in `Bf16Columns` if `BF16` is set, and otherwise in f32.
///
/// bf16 weights are widened to f32 in registers, so activations keep all their precision.
struct Avx2Ops<const BF16: bool>;

impl<const BF16: bool> SimdOps for Avx2Ops<BF16> {
    type Sums = [__m256; 2];
    type Lhs = __m256;
    type Rhs = [__m256; 2];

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
    unsafe fn load_lhs(from: *const f32) -> __m256 {
        _mm256_set1_ps(*from)
    }

    #[inline(always)]
    unsafe fn load_rhs(from: *const f32) -> Self::Rhs {
        if !BF16 {
            return Self::load(from);
        }
        let words = _mm256_loadu_si256(from.cast());
        let low = _mm256_slli_epi32::<16>(words);
        let high = _mm256_and_si256(words, _mm256_set1_epi32(-1 << 16));
        [_mm256_castsi256_ps(low), _mm256_castsi256_ps(high)]
    }

    #[inline(always)]
    unsafe fn multiply_add(lhs: __m256, rhs: Self::Rhs, sums: Self::Sums) -> Self::Sums {
        [_mm256_fmadd_ps(lhs, rhs[0], sums[0]), _mm256_fmadd_ps(lhs, rhs[1], sums[1])]
    }
}

/// AVX-512 operations. `FORMAT` is the `GemmPanelLayout` of `rhs`, as one of the constants below.
struct Avx512Ops<const FORMAT: u8>;

const F32: u8 = GemmPanelLayout::F32 as u8;
/// bf16 weights are widened to f32, which gives exactly the sums of `Avx2Ops`.
const WIDENED: u8 = GemmPanelLayout::Bf16Columns as u8;
/// Both operands hold pairs of bf16, and one instruction covers two values of k.
const PAIRS: u8 = GemmPanelLayout::Bf16Pairs as u8;

impl<const FORMAT: u8> SimdOps for Avx512Ops<FORMAT> {
    type Sums = __m512;
    type Lhs = __m512;
    type Rhs = __m512;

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
    unsafe fn load_lhs(from: *const f32) -> __m512 {
        _mm512_set1_ps(*from)
    }

    #[inline(always)]
    unsafe fn load_rhs(from: *const f32) -> __m512 {
        if FORMAT != WIDENED {
            return _mm512_loadu_ps(from);
        }
        // The shuffle gives each f32 two zero low bytes (0x80), and as its high bytes one bf16 from
        // the same 128-bit quarter of the register.
        let shuffle: [u32; 16] = const {
            let mut shuffle = [0; 16];
            let mut lane = 0;
            while lane < 16 {
                shuffle[lane] = 0x0100_8080 + 0x0101_0000 * (lane % 4 * 4 + lane / 8 * 2) as u32;
                lane += 1;
            }
            shuffle
        };
        let duplicated = _mm512_broadcast_i64x4(_mm256_loadu_si256(from.cast()));
        _mm512_castsi512_ps(_mm512_shuffle_epi8(
            duplicated,
            _mm512_loadu_si512(shuffle.as_ptr().cast()),
        ))
    }

    #[inline(always)]
    unsafe fn multiply_add(lhs: __m512, rhs: __m512, sums: __m512) -> __m512 {
        let as_bf16 = std::mem::transmute::<__m512, __m512bh>;
        if FORMAT == PAIRS {
            _mm512_dpbf16_ps(sums, as_bf16(lhs), as_bf16(rhs))
        } else {
            _mm512_fmadd_ps(lhs, rhs, sums)
        }
    }
}
