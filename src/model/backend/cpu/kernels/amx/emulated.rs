//! Emulates AMX's instructions, so that any CPU can test its microkernels. It panics where the real
//! ones would fault.

// Each function here is one instruction. `AmxSession::multiply` states what they need.
#![allow(unsafe_op_in_unsafe_fn)]

use super::{Operand, ROW_BYTES, TileConfig, TileOps};

/// The configured rows of each register, as 16 words each.
#[derive(Default)]
pub struct EmulatedTiles([Vec<[[u8; 4]; 16]>; 8]);

impl EmulatedTiles {
    fn tile(&mut self, tile: usize) -> &mut [[[u8; 4]; 16]] {
        assert!(!self.0[tile].is_empty(), "tmm{tile} is not configured");
        &mut self.0[tile]
    }
}

impl TileOps for EmulatedTiles {
    unsafe fn configure(&mut self, config: &TileConfig) {
        assert!(size_of_val(config) == 64 && config.palette == 1 && config.reserved == [0; 15]);
        for (index, tile) in self.0.iter_mut().enumerate() {
            let rows = usize::from(config.rows[index]);
            assert!(rows <= 16);
            assert_eq!(usize::from(config.row_bytes[index]), if rows == 0 { 0 } else { ROW_BYTES });
            *tile = vec![[[0; 4]; 16]; rows];
        }
    }

    unsafe fn zero<const TILE: usize>(&mut self) {
        self.tile(TILE).fill([[0; 4]; 16]);
    }

    unsafe fn load<const TILE: usize>(&mut self, from: *const u8, stride: usize) {
        for (index, row) in self.tile(TILE).iter_mut().enumerate() {
            *row = *from.add(index * stride).cast();
        }
    }

    unsafe fn store<const TILE: usize>(&mut self, to: *mut u8, stride: usize) {
        for (index, row) in self.tile(TILE).iter().enumerate() {
            *to.add(index * stride).cast() = *row;
        }
    }

    unsafe fn dot<const SUMS: usize, const LHS: usize, const RHS: usize>(&mut self, kind: Operand) {
        let [sums, lhs, rhs] = self.0.get_disjoint_mut([SUMS, LHS, RHS]).unwrap();
        assert!(!sums.is_empty() && sums.len() == lhs.len() && rhs.len() == 16);
        for (sums, lhs) in sums.iter_mut().zip(lhs) {
            for (&a, step) in lhs.iter().zip(rhs.iter()) {
                for (sum, &b) in sums.iter_mut().zip(step) {
                    *sum = multiply_add(kind, a, b, *sum);
                }
            }
        }
    }

    unsafe fn release(&mut self) {
        *self = Self::default();
    }
}

fn multiply_add(kind: Operand, a: [u8; 4], b: [u8; 4], sum: [u8; 4]) -> [u8; 4] {
    if kind == Operand::Int8 {
        let dot: i32 = (0..4).map(|k| i32::from(a[k] as i8) * i32::from(b[k])).sum();
        return (i32::from_le_bytes(sum) + dot).to_le_bytes();
    }
    let half = |word: [u8; 4], k: usize| f32::from_le_bytes([0, 0, word[k], word[k + 1]]);
    (f32::from_le_bytes(sum) + half(a, 0) * half(b, 0) + half(a, 2) * half(b, 2)).to_le_bytes()
}
