//! The unit in which int8 weights are stored and multiplied: 32 columns by 32 values of k.
//!
//! ```text
//! Int8Block   [8 steps, 32 columns, 4 values of k]   each byte is w + ZERO_POINT
//! ```
//!
//! That is the order in which VNNI, AMX and NEON's dot product all read their weights.
//!
//! AVX2 has no such instruction, and is fastest if it sums a *half block* in 16 bits: the first two
//! bytes of each of a column's steps, or the last two. By Cauchy-Schwarz that cannot overflow while
//! the norms of the two operands' half blocks multiply to at most `i16::MAX`. Weights and activations
//! are scaled to keep to that.

use bytemuck::{Pod, Zeroable};

/// The number of columns in a block, and of its values of k.
pub const BLOCK: usize = 32;
pub const STEPS_PER_BLOCK: usize = BLOCK / 4;
/// The byte that stands for a weight of zero.
pub const ZERO_POINT: u8 = 128;

/// Four consecutive values of k for each column.
pub type Step = [[u8; 4]; BLOCK];

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Int8Block(pub [Step; STEPS_PER_BLOCK]);

impl Int8Block {
    #[inline(always)]
    pub fn get(&self, column: usize, k: usize) -> u8 {
        self.0[k / 4][column][k % 4]
    }

    /// Writes this block to `out` with the columns and k exchanged, for the backward pass.
    #[inline(always)]
    pub fn transpose_into(&self, out: &mut Self) {
        #[cfg(target_arch = "x86_64")]
        if crate::model::backend::cpu::support::isa::has_avx2() {
            // SAFETY: the line above checked that the CPU has these instructions.
            return unsafe { super::microkernel::transpose_avx2(self, out) };
        }
        self.transpose_plainly(out);
    }

    pub fn transpose_plainly(&self, out: &mut Self) {
        for (step, columns) in self.0.iter().enumerate() {
            for (out_step, square) in out.0.iter_mut().zip(columns.as_chunks::<4>().0) {
                for k in 0..4 {
                    out_step[4 * step + k] = std::array::from_fn(|column| square[column][k]);
                }
            }
        }
    }

    /// Returns the largest squared norm of a half block.
    #[inline(always)]
    pub fn max_square_norm(&self) -> i32 {
        let mut norms = [0; 2 * BLOCK];
        for step in &self.0 {
            let pairs: &[u16; 2 * BLOCK] = bytemuck::cast_slice(step).try_into().expect("a step");
            for (norm, &pair) in norms.iter_mut().zip(pairs) {
                let first = i32::from(pair & 0xff) - i32::from(ZERO_POINT);
                let second = i32::from(pair >> 8) - i32::from(ZERO_POINT);
                *norm += first * first + second * second;
            }
        }
        norms.into_iter().fold(0, i32::max)
    }
}
