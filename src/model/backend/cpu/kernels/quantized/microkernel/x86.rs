//! The integer microkernel in AVX2, and in VNNI at both widths.

// Each function here is intrinsics under the safety contract of `TileFn` or of `DotOps`.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_mut, cast_ref, cast_slice};

use super::super::activations::{BLOCKS_PER_GROUP, QuantizedGroup};
use super::super::block::{BLOCK, Int8Block};
use super::dot::{DotOps, dot_tile, tiles};
use super::{Int8Microkernel, Prefetch, RowSums, add_scaled};

pub static AVX2: Int8Microkernel = Int8Microkernel {
    tiles: &[
        tile_avx2::<1, 4>,
        tile_avx2::<2, 4>,
        tile_avx2::<3, 2>,
        tile_avx2::<4, 2>,
        tile_avx2::<5, 2>,
    ],
};
pub static AVX_VNNI: Int8Microkernel =
    Int8Microkernel { tiles: &tiles!(tile_avx_vnni, Vnni256, [1 4] [2 4] [3 2] [4 2] [5 2] [6 2]) };
pub static AVX512_VNNI: Int8Microkernel = Int8Microkernel {
    tiles: &tiles!(tile_avx512_vnni, Vnni512, [1 2] [2 2] [3 2] [4 2] [5 2] [6 2] [7 2] [8 2]),
};

/// Sums each half block in 16 bits, which `block.rs` shows to be exact. Eight multiplications then
/// share the instruction that widens them, which would otherwise halve the speed.
#[target_feature(enable = "avx2")]
unsafe fn tile_avx2<const ROWS: usize, const VECTORS: usize>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    let lhs = &lhs[..ROWS];
    for first in (0..BLOCK).step_by(8 * VECTORS) {
        let mut products = [[_mm256_setzero_si256(); VECTORS]; ROWS];
        for (index, block) in rhs.iter().enumerate().take(BLOCKS_PER_GROUP) {
            if first == 0 {
                prefetch.block(index);
            }
            let mut halves = [[_mm256_setzero_si256(); VECTORS]; ROWS];
            for row in 0..ROWS {
                halves[row] =
                    [_mm256_set1_epi32(cast(lhs[row].half_block_offsets[index])); VECTORS];
            }
            // The compiler does not unroll a loop that holds this much assembly.
            macro_rules! steps {
                ($($step:literal)*) => {$(
                    add_step(&mut halves, lhs, index, $step, &block.0[$step][first..]);
                )*};
            }
            steps!(0 1 2 3 4 5 6 7);
            for row in 0..ROWS {
                for vector in 0..VECTORS {
                    let widened = _mm256_madd_epi16(halves[row][vector], _mm256_set1_epi16(1));
                    products[row][vector] = _mm256_add_epi32(products[row][vector], widened);
                }
            }
        }
        for row in 0..ROWS {
            add_scaled(&mut sums[row][first..], cast_slice(&products[row]), 0, lhs[row].scale);
        }
    }
}

/// Adds one step of the block at `index` to the 16-bit sums.
#[inline(always)]
unsafe fn add_step<const ROWS: usize, const VECTORS: usize>(
    halves: &mut [[__m256i; VECTORS]; ROWS],
    lhs: &[QuantizedGroup],
    index: usize,
    step: usize,
    columns: &[[u8; 4]],
) {
    let weights = columns.as_ptr().cast::<[__m256i; VECTORS]>().read();
    for row in 0..ROWS {
        let values = _mm256_set1_epi32(cast(lhs[row].values[index].as_chunks::<4>().0[step]));
        for vector in 0..VECTORS {
            halves[row][vector] = multiply_add(halves[row][vector], weights[vector], values);
        }
    }
}

/// With intrinsics, the compiler reorders these sums and runs out of registers.
#[inline]
#[target_feature(enable = "avx2")]
unsafe fn multiply_add(mut sums: __m256i, weights: __m256i, values: __m256i) -> __m256i {
    asm!(
        "vpmaddubsw {products}, {weights}, {values}",
        "vpaddw {sums}, {sums}, {products}",
        products = out(ymm_reg) _,
        weights = in(ymm_reg) weights,
        values = in(ymm_reg) values,
        sums = inout(ymm_reg) sums,
        options(nomem, nostack, preserves_flags),
    );
    sums
}

#[target_feature(enable = "avx2,avxvnni")]
unsafe fn tile_avx_vnni<D: DotOps, const ROWS: usize, const VECTORS: usize>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    dot_tile::<D, ROWS, VECTORS>(lhs, rhs, sums, prefetch);
}

#[target_feature(enable = "avx512f,avx512vnni")]
unsafe fn tile_avx512_vnni<D: DotOps, const ROWS: usize, const VECTORS: usize>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    dot_tile::<D, ROWS, VECTORS>(lhs, rhs, sums, prefetch);
}

struct Vnni256;

impl DotOps for Vnni256 {
    type Sums = __m256i;
    type Weights = __m256i;

    #[inline(always)]
    unsafe fn load(step: &[[u8; 4]]) -> __m256i {
        _mm256_loadu_si256(step[..8].as_ptr().cast())
    }

    #[inline(always)]
    unsafe fn dot(sums: __m256i, weights: __m256i, values: [i8; 4]) -> __m256i {
        _mm256_dpbusd_avx_epi32(sums, weights, _mm256_set1_epi32(cast(values)))
    }
}

struct Vnni512;

impl DotOps for Vnni512 {
    type Sums = __m512i;
    type Weights = __m512i;

    #[inline(always)]
    unsafe fn load(step: &[[u8; 4]]) -> __m512i {
        _mm512_loadu_si512(step[..16].as_ptr().cast())
    }

    #[inline(always)]
    unsafe fn dot(sums: __m512i, weights: __m512i, values: [i8; 4]) -> __m512i {
        _mm512_dpbusd_epi32(sums, weights, _mm512_set1_epi32(cast(values)))
    }
}

/// Does `Int8Block::transpose_into`. Each 16 bytes are a square of four columns by four values of k,
/// which is transposed by one shuffle and moved to its mirrored place.
#[target_feature(enable = "avx2")]
pub unsafe fn transpose_avx2(block: &Int8Block, out: &mut Int8Block) {
    let squares: &[[__m128i; 8]; 8] = cast_ref(block);
    let out: &mut [[__m256i; 4]; 8] = cast_mut(out);
    let order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
    let order = _mm256_broadcastsi128_si256(order);
    for (index, step) in out.iter_mut().enumerate() {
        for (pair, vector) in step.iter_mut().enumerate() {
            let two = _mm256_set_m128i(squares[2 * pair + 1][index], squares[2 * pair][index]);
            *vector = _mm256_shuffle_epi8(two, order);
        }
    }
}
