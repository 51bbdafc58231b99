//! The integer microkernel: one group of some rows, times the same group of 32 columns.
//!
//! ```text
//! lhs    [rows] of QuantizedGroup
//! rhs    [up to 8] of Int8Block
//! sums   [rows, 32]    += lhs.scale * (lhs.values · (rhs - ZERO_POINT))
//! ```
//!
//! To add an instruction set that has a dot product of four bytes, implement `DotOps`, and list its
//! tiles in `detect_all`.

mod amx;
mod dot;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
pub use self::x86::transpose_avx2;
use super::activations::{BLOCKS_PER_GROUP, QuantizedGroup};
use super::block::{BLOCK, Int8Block};
use crate::model::backend::cpu::support::isa;

/// One row's running sums for 32 columns.
pub type RowSums = [f32; BLOCK];

/// Adds one tile's products to its sums. The CPU must have the function's instructions, `lhs` and
/// `sums` must have the tile's number of rows, and `rhs` an even number of blocks, up to a group.
type TileFn = unsafe fn(&[QuantizedGroup], &[Int8Block], &mut [RowSums], Prefetch);

/// A microkernel that this CPU can run. Only this folder creates one.
pub struct Int8Microkernel {
    /// Entry `n` computes a tile of `n + 1` rows.
    tiles: &'static [TileFn],
}

/// The weights that will be needed next. Their addresses need not be valid.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub address: *const u8,
    /// The distance in bytes from one of the group's blocks to the next.
    pub block_stride: usize,
    /// The number of cache lines to fetch from each block.
    pub lines: usize,
}

impl Prefetch {
    /// Splits off the first lines of each block.
    #[inline(always)]
    fn take_lines(&mut self, lines: usize) -> Self {
        let taken = Self { lines: lines.min(self.lines), ..*self };
        self.address = self.address.wrapping_add(64 * taken.lines);
        self.lines -= taken.lines;
        taken
    }

    #[inline(always)]
    fn block(self, block: usize) {
        let start = self.address.wrapping_add(block * self.block_stride);
        for line in 0..self.lines {
            isa::prefetch(start.wrapping_add(64 * line));
        }
    }
}

impl Int8Microkernel {
    pub fn fastest() -> &'static Self {
        static FASTEST: LazyLock<&Int8Microkernel> =
            LazyLock::new(|| Int8Microkernel::detect_all().pop().unwrap_or(&dot::PLAIN));
        *FASTEST
    }

    /// Returns the microkernels that this CPU can run, slowest first.
    fn detect_all() -> Vec<&'static Self> {
        let candidates = [
            (true, &dot::PLAIN),
            #[cfg(target_arch = "aarch64")]
            (std::arch::is_aarch64_feature_detected!("dotprod"), &neon::NEON_DOT),
            #[cfg(target_arch = "x86_64")]
            (isa::has_avx2(), &x86::AVX2),
            #[cfg(target_arch = "x86_64")]
            (isa::has_avx2() && is_x86_feature_detected!("avxvnni"), &x86::AVX_VNNI),
            #[cfg(target_arch = "x86_64")]
            (isa::has_avx512() && is_x86_feature_detected!("avx512vnni"), &x86::AVX512_VNNI),
            #[cfg(target_arch = "x86_64")]
            (isa::has_amx() && is_x86_feature_detected!("avx512vnni"), &amx::AMX),
        ];
        candidates.into_iter().filter_map(|(is_here, kernel)| is_here.then_some(kernel)).collect()
    }

    /// Returns every microkernel that this CPU can run or emulate.
    #[cfg(test)]
    pub fn all_supported() -> Vec<&'static Self> {
        let emulated = [&dot::EMULATED_VNNI, &amx::EMULATED_AMX];
        Self::detect_all().into_iter().chain(emulated).collect()
    }

    /// Adds `lhs · rhs` to `sums`. Each tile prefetches its own part of `prefetch`.
    #[inline(always)]
    pub(super) fn accumulate(
        &self,
        lhs: &[QuantizedGroup],
        rhs: &[Int8Block],
        sums: &mut [RowSums],
        mut prefetch: Prefetch,
    ) {
        assert!(lhs.len() == sums.len() && rhs.len() <= BLOCKS_PER_GROUP);
        assert!(rhs.len().is_multiple_of(2));
        let max_rows = self.tiles.len();
        let lines_per_tile = prefetch.lines.div_ceil((lhs.len() / max_rows).max(1));
        for (lhs, sums) in lhs.chunks(max_rows).zip(sums.chunks_mut(max_rows)) {
            let prefetch = prefetch.take_lines(lines_per_tile);
            // SAFETY: the sizes are checked above, and `detect_all` checked the instructions.
            unsafe { self.tiles[lhs.len() - 1](lhs, rhs, sums, prefetch) };
        }
    }
}

/// Adds `scale * (products + offset)` to `sums`. It uses no FMA, so every CPU rounds alike.
#[inline(always)]
fn add_scaled(sums: &mut [f32], products: &[i32], offset: i32, scale: f32) {
    for (sum, product) in sums.iter_mut().zip(products) {
        *sum += product.wrapping_add(offset) as f32 * scale;
    }
}
