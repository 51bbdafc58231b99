//! AMX's instructions, for which stable Rust has no intrinsics.

// Each function here is one instruction. `AmxSession::multiply` states what they need.
#![allow(unsafe_op_in_unsafe_fn)]

use std::arch::asm;

use super::{Operand, TileConfig, TileOps};

#[derive(Default)]
pub struct HardwareTiles;

impl TileOps for HardwareTiles {
    #[inline(always)]
    unsafe fn configure(&mut self, config: &TileConfig) {
        asm!("ldtilecfg [{}]", in(reg) config, options(readonly, nostack));
    }

    #[inline(always)]
    unsafe fn zero<const TILE: usize>(&mut self) {
        asm!("tilezero tmm{}", const TILE, options(nomem, nostack));
    }

    #[inline(always)]
    unsafe fn load<const TILE: usize>(&mut self, from: *const u8, stride: usize) {
        asm!(
            "tileloadd tmm{}, [{} + {} * 1]", const TILE, in(reg) from, in(reg) stride,
            options(readonly, nostack),
        );
    }

    #[inline(always)]
    unsafe fn store<const TILE: usize>(&mut self, to: *mut u8, stride: usize) {
        asm!(
            "tilestored [{} + {} * 1], tmm{}", in(reg) to, in(reg) stride, const TILE,
            options(nostack),
        );
    }

    #[inline(always)]
    unsafe fn dot<const SUMS: usize, const LHS: usize, const RHS: usize>(&mut self, kind: Operand) {
        match kind {
            Operand::Bf16 => asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}", const SUMS, const LHS, const RHS,
                options(nomem, nostack),
            ),
            Operand::Int8 => asm!(
                "tdpbsud tmm{}, tmm{}, tmm{}", const SUMS, const LHS, const RHS,
                options(nomem, nostack),
            ),
        }
    }

    #[inline(always)]
    unsafe fn release(&mut self) {
        asm!("tilerelease", options(nomem, nostack));
    }
}
