//! The bf16 microkernel in AMX. Its tiles have up to 32 rows.

#![cfg(any(test, target_arch = "x86_64"))]

use super::{GemmPanelLayout, Microkernel, OutputMode, TileArgs, TileFn};
use crate::model::backend::cpu::kernels::amx::{self, AmxOperands, AmxSession, Operand, TileOps};
use crate::model::backend::cpu::support::isa::{LANES, prefetch};

#[cfg(target_arch = "x86_64")]
pub static AMX_BF16: Microkernel =
    microkernel(&[tile_amx::<1> as TileFn; amx::ROWS], &[tile_amx::<2> as TileFn; amx::ROWS]);
#[cfg(test)]
pub static EMULATED_AMX_BF16: Microkernel = microkernel(
    &[tile::<amx::emulated::EmulatedTiles, 1> as TileFn; amx::ROWS],
    &[tile::<amx::emulated::EmulatedTiles, 2> as TileFn; amx::ROWS],
);

const fn microkernel(one_panel: &'static [TileFn], two_panels: &'static [TileFn]) -> Microkernel {
    let format = GemmPanelLayout::Bf16Pairs;
    Microkernel { format, step_multiple: amx::TILE_ROWS, one_panel, two_panels }
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
unsafe fn tile_amx<const PANELS: usize>(args: &TileArgs) {
    // SAFETY: this function has the same contract.
    unsafe { tile::<amx::HardwareTiles, PANELS>(args) }
}

/// Has the contract of `compute_tile`. A tile of one panel computes it twice, and keeps one.
#[inline(always)]
unsafe fn tile<T: TileOps, const PANELS: usize>(tile: &TileArgs) {
    assert!(tile.lhs_step_stride == 1 && tile.output_mode != OutputMode::Continue);
    for line in (0..tile.prefetch_stride * tile.steps / 2).step_by(LANES) {
        for panel in 0..PANELS {
            prefetch(tile.prefetch.wrapping_add(panel * tile.rhs_panel_stride + line));
        }
    }
    let operands = AmxOperands {
        kind: Operand::Bf16,
        lhs: tile.lhs.cast(),
        lhs_row_stride: tile.lhs_row_stride * size_of::<f32>(),
        rows: tile.rows,
        rhs: [tile.rhs.cast(), tile.rhs.wrapping_add((PANELS - 1) * tile.rhs_panel_stride).cast()],
        rhs_step_stride: tile.rhs_step_stride * size_of::<f32>(),
        steps: tile.steps,
    };
    let mut session = AmxSession::<T>::default();
    // SAFETY: the caller vouches for the instructions and the operands, and `Gemm` keeps the steps to
    // the microkernel's multiple.
    let products = unsafe { session.multiply(&operands) };
    for (row, products) in products.iter().enumerate() {
        let start = tile.out.wrapping_add(row * tile.out_row_stride);
        // SAFETY: this is one row of the tile's output.
        let out = unsafe { std::slice::from_raw_parts_mut(start, PANELS * LANES) };
        for (out, &bits) in out.iter_mut().zip(products) {
            let product = f32::from_bits(bits as u32);
            *out = if tile.output_mode == OutputMode::Add { *out + product } else { product };
        }
    }
}
