//! The integer microkernel in AMX.

#![cfg(any(test, target_arch = "x86_64"))]

use super::super::activations::QuantizedGroup;
use super::super::block::{Int8Block, Step};
use super::{Int8Microkernel, Prefetch, RowSums, TileFn, add_scaled};
use crate::model::backend::cpu::kernels::amx::{self, AmxOperands, AmxSession, Operand, TileOps};

/// Tiles are this many rows, so that one configuration of the registers serves many products.
const MAX_ROWS: usize = 6 * amx::ROWS;

#[cfg(target_arch = "x86_64")]
pub static AMX: Int8Microkernel = Int8Microkernel { tiles: &[tile_amx as TileFn; MAX_ROWS] };
#[cfg(test)]
pub static EMULATED_AMX: Int8Microkernel =
    Int8Microkernel { tiles: &[tile::<amx::emulated::EmulatedTiles> as TileFn; MAX_ROWS] };

/// A few rows go to VNNI, since they would not repay setting up the registers.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn tile_amx(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    // SAFETY: this function has the same contract.
    unsafe {
        match super::x86::AVX512_VNNI.tiles.get(lhs.len() - 1) {
            Some(vnni_tile) => vnni_tile(lhs, rhs, sums, prefetch),
            None => tile::<amx::HardwareTiles>(lhs, rhs, sums, prefetch),
        }
    }
}

#[inline(always)]
unsafe fn tile<T: TileOps>(
    lhs: &[QuantizedGroup],
    rhs: &[Int8Block],
    sums: &mut [RowSums],
    prefetch: Prefetch,
) {
    let mut session = AmxSession::<T>::default();
    let mut unfetched = 0..rhs.len();
    let blocks_per_product = rhs.len().div_ceil(lhs.len().div_ceil(amx::ROWS));
    for (lhs, sums) in lhs.chunks(amx::ROWS).zip(sums.chunks_mut(amx::ROWS)) {
        unfetched.by_ref().take(blocks_per_product).for_each(|block| prefetch.block(block));
        let operands = AmxOperands {
            kind: Operand::Int8,
            lhs: lhs.as_ptr().cast(),
            lhs_row_stride: size_of::<QuantizedGroup>(),
            rows: lhs.len(),
            rhs: [rhs.as_ptr().cast(), rhs.as_ptr().cast::<u8>().wrapping_add(amx::ROW_BYTES)],
            rhs_step_stride: size_of::<Step>(),
            steps: size_of_val(rhs) / size_of::<Step>(),
        };
        // SAFETY: a `QuantizedGroup` starts with its values, and the steps are an even number of
        // blocks, so a multiple of 16. The caller vouches for the instructions.
        let products = unsafe { session.multiply(&operands) };
        for ((sums, products), lhs) in sums.iter_mut().zip(products).zip(lhs) {
            add_scaled(sums, products, lhs.offset, lhs.scale);
        }
    }
}
