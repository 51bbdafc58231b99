//! Reads, writes and transposes the GEMM's panels, a square of 16 by 16 values at a time.

use std::array::from_fn;

use super::microkernel::GemmPanelLayout;
use crate::model::backend::cpu::support::isa::LANES;

/// Sixteen values of the inner index k, for each column of a panel: `[k][column]`.
pub type Square = [[f32; LANES]; LANES];

/// Rounds two values to the nearest bf16, ties to even, and packs them in one word.
#[inline(always)]
pub fn bf16_pair(low: f32, high: f32) -> u32 {
    let round = |value: f32| {
        let bits = value.to_bits();
        if value.is_nan() { 0x7fc0 } else { bits.wrapping_add(0x7fff + (bits >> 16 & 1)) >> 16 }
    };
    round(low) | round(high) << 16
}

/// Undoes `bf16_pair`. A bf16 is the high half of an f32.
#[inline(always)]
pub fn widen_pair(word: u32) -> [f32; 2] {
    [f32::from_bits(word << 16), f32::from_bits(word & 0xffff_0000)]
}

impl GemmPanelLayout {
    pub fn words_per_square(self) -> usize {
        self.steps(LANES) * self.words_per_step()
    }

    /// Returns the value at `(k, column)` of a panel.
    #[inline(always)]
    pub fn read_value(self, panel: &[u32], k: usize, column: usize) -> f32 {
        match self {
            Self::F32 => f32::from_bits(panel[k * LANES + column]),
            Self::Bf16Columns => widen_pair(panel[k * 8 + column % 8])[column / 8],
            Self::Bf16Pairs => widen_pair(panel[k / 2 * LANES + column])[k % 2],
        }
    }

    /// Rounds `square` to this layout.
    #[inline(always)]
    pub fn write_square(self, square: &Square, words: &mut [u32]) {
        match self {
            Self::F32 => words.copy_from_slice(bytemuck::cast_slice(square)),
            Self::Bf16Columns => {
                for (words, values) in words.as_chunks_mut::<8>().0.iter_mut().zip(square) {
                    *words = from_fn(|lane| bf16_pair(values[lane], values[lane + 8]));
                }
            }
            Self::Bf16Pairs => {
                let steps = words.as_chunks_mut::<LANES>().0.iter_mut();
                for (words, [even, odd]) in steps.zip(square.as_chunks().0) {
                    *words = from_fn(|lane| bf16_pair(even[lane], odd[lane]));
                }
            }
        }
    }

    /// Copies a square in this layout with its columns and k exchanged.
    ///
    /// In bf16, two words hold a 2 by 2 part of the square. Those parts are transposed by exchanging
    /// halves of words, and moved by transposing whole words.
    #[inline(always)]
    pub fn transpose_square(self, words: &[u32], out: &mut [u32]) {
        let rows = words.as_chunks::<8>().0;
        let out = out.as_chunks_mut::<8>().0;
        match self {
            Self::F32 => {
                for (upper, left) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                    let quarter = transpose_8x8(from_fn(|row| rows[16 * upper + 2 * row + left]));
                    for (row, words) in quarter.into_iter().enumerate() {
                        out[16 * left + 2 * row + upper] = words;
                    }
                }
            }
            Self::Bf16Columns => {
                let (rows, out) = (&rows[..16], &mut out[..16]);
                let lows = transpose_8x8(from_fn(|k| low_halves(rows[k], rows[k + 8])));
                let highs = transpose_8x8(from_fn(|k| high_halves(rows[k], rows[k + 8])));
                out[..8].copy_from_slice(&lows);
                out[8..].copy_from_slice(&highs);
            }
            Self::Bf16Pairs => {
                let steps = words.as_chunks::<LANES>().0;
                let even_columns = transpose_8x8(from_fn(|step| from_fn(|n| steps[step][2 * n])));
                let odd_columns =
                    transpose_8x8(from_fn(|step| from_fn(|n| steps[step][2 * n + 1])));
                for (step, out) in out.as_flattened_mut().chunks_exact_mut(LANES).enumerate() {
                    let lows = low_halves(even_columns[step], odd_columns[step]);
                    let highs = high_halves(even_columns[step], odd_columns[step]);
                    for (n, pair) in out.as_chunks_mut().0.iter_mut().enumerate() {
                        *pair = [lows[n], highs[n]];
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn low_halves(first: [u32; 8], second: [u32; 8]) -> [u32; 8] {
    from_fn(|lane| first[lane] & 0xffff | second[lane] << 16)
}

#[inline(always)]
fn high_halves(first: [u32; 8], second: [u32; 8]) -> [u32; 8] {
    from_fn(|lane| first[lane] >> 16 | second[lane] & 0xffff_0000)
}

#[inline(always)]
fn transpose_8x8(rows: [[u32; 8]; 8]) -> [[u32; 8]; 8] {
    #[cfg(target_arch = "x86_64")]
    if crate::model::backend::cpu::support::isa::has_avx2() {
        // SAFETY: the line above checked that the CPU has these instructions.
        return unsafe { transpose_8x8_avx2(rows) };
    }
    from_fn(|column| from_fn(|row| rows[row][column]))
}

/// Exchanges single words between neighbouring rows, then pairs, and then halves.
#[cfg(target_arch = "x86_64")]
#[inline]
#[target_feature(enable = "avx2")]
fn transpose_8x8_avx2(rows: [[u32; 8]; 8]) -> [[u32; 8]; 8] {
    use std::arch::x86_64::*;

    let [a, b, c, d, e, f, g, h]: [__m256i; 8] = bytemuck::cast(rows);
    let singles = |x, y| (_mm256_unpacklo_epi32(x, y), _mm256_unpackhi_epi32(x, y));
    let pairs = |x, y| (_mm256_unpacklo_epi64(x, y), _mm256_unpackhi_epi64(x, y));
    let halves =
        |x, y| (_mm256_permute2x128_si256::<0x20>(x, y), _mm256_permute2x128_si256::<0x31>(x, y));
    let ((a, b), (c, d), (e, f), (g, h)) =
        (singles(a, b), singles(c, d), singles(e, f), singles(g, h));
    let ((a, b), (c, d), (e, f), (g, h)) = (pairs(a, c), pairs(b, d), pairs(e, g), pairs(f, h));
    let ((a, e), (b, f), (c, g), (d, h)) = (halves(a, e), halves(b, f), halves(c, g), halves(d, h));
    bytemuck::cast([a, b, c, d, e, f, g, h])
}
