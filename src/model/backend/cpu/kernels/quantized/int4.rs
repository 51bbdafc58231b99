//! Compresses a block of int8 weights to 4.5 bits each.
//!
//! A column's 32 bytes are `min + scale * code`, with codes from 0 to 15. `min` and `scale` are
//! whole numbers, so expanding a block is exact.

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::block::{BLOCK, Int8Block, STEPS_PER_BLOCK, ZERO_POINT};
use super::quantize::{round, to_integer};

const MAX_CODE: f32 = 15.0;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Int4Block {
    pub scales: [u8; BLOCK],
    pub mins: [u8; BLOCK],
    /// Entry `n` has a word for each column. Step `2n` is in the low half of its bytes, and step
    /// `2n + 1` in the high half.
    pub codes: [[u32; BLOCK]; STEPS_PER_BLOCK / 2],
}

/// One value for each column. The search runs on all columns at once, so that it is vectorised.
type Columns = [f32; BLOCK];

/// The 16 levels of each column, relative to `ZERO_POINT`, and their squared error.
struct Levels {
    mins: Columns,
    scales: Columns,
    errors: Columns,
}

impl Int4Block {
    /// Compresses `values`, which are `[k, column]` and within ±127.
    #[inline(always)]
    pub fn new(values: &[Columns; BLOCK]) -> Self {
        let Levels { mins, scales, .. } = best_levels(values);
        let mut block = Self::zeroed();
        for column in 0..BLOCK {
            block.scales[column] = scales[column] as u8;
            block.mins[column] = (mins[column] + f32::from(ZERO_POINT)) as u8;
        }
        let inv_scales: Columns = from_fn(|column| scales[column].recip());
        for (k, values) in values.iter().enumerate() {
            let shift = k % 4 * 8 + k / 4 % 2 * 4;
            for (column, word) in block.codes[k / 8].iter_mut().enumerate() {
                let code = nearest_code(values[column] - mins[column], inv_scales[column]);
                *word |= (to_integer(code) as u32) << shift;
            }
        }
        block
    }

    pub fn code(&self, column: usize, k: usize) -> u8 {
        (self.codes[k / 8][column] >> (k % 4 * 8 + k / 4 % 2 * 4)) as u8 & 0xf
    }

    #[inline(always)]
    pub fn expand_into(&self, out: &mut Int8Block) {
        let steps: &mut [[[u32; BLOCK]; 2]; STEPS_PER_BLOCK / 2] = bytemuck::cast_mut(out);
        // No byte exceeds 255, so a word's four bytes are scaled at once without a carry.
        for column in 0..BLOCK {
            let scale = u32::from(self.scales[column]);
            let min = u32::from_ne_bytes([self.mins[column]; 4]);
            for (pair, codes) in steps.iter_mut().zip(&self.codes) {
                pair[0][column] = (codes[column] & 0x0f0f_0f0f) * scale + min;
                pair[1][column] = (codes[column] >> 4 & 0x0f0f_0f0f) * scale + min;
            }
        }
    }
}

#[inline(always)]
fn nearest_code(above_min: f32, inv_scale: f32) -> f32 {
    between(round(above_min * inv_scale), 0.0, MAX_CODE)
}

/// Unlike `f32::clamp`, this is two instructions, and gives `low` for NaN.
#[inline(always)]
fn between(value: f32, low: f32, high: f32) -> f32 {
    let raised = if value > low { value } else { low };
    if raised < high { raised } else { high }
}

/// Tries three scales, each at three offsets, around the levels that just span each column.
#[inline(always)]
fn best_levels(values: &[Columns; BLOCK]) -> Levels {
    let mut lows = values[0];
    let mut highs = values[0];
    for values in values {
        for column in 0..BLOCK {
            let value = values[column];
            lows[column] = if value < lows[column] { value } else { lows[column] };
            highs[column] = if value > highs[column] { value } else { highs[column] };
        }
    }
    let mut best =
        Levels { mins: [0.0; BLOCK], scales: [1.0; BLOCK], errors: [f32::INFINITY; BLOCK] };
    for scale_change in [0.0, -1.0, 1.0] {
        for offset in [0.0, -0.33, 0.33] {
            let mut scales = [0.0; BLOCK];
            let mut mins = [0.0; BLOCK];
            for column in 0..BLOCK {
                let spanning = round((highs[column] - lows[column]) / (MAX_CODE + 0.5));
                let scale = between(spanning + scale_change, 1.0, 16.0);
                let middle = (lows[column] + highs[column]) / 2.0;
                scales[column] = scale;
                mins[column] = middle + (offset - MAX_CODE / 2.0) * scale;
            }
            let tried = fit_mins(values, mins, scales);
            for column in 0..BLOCK {
                let is_better = tried.errors[column] < best.errors[column];
                let pick = |new: &Columns, old: &Columns| {
                    let (new, old) = (new[column], old[column]);
                    if is_better { new } else { old }
                };
                best.mins[column] = pick(&tried.mins, &best.mins);
                best.scales[column] = pick(&tried.scales, &best.scales);
                best.errors[column] = pick(&tried.errors, &best.errors);
            }
        }
    }
    best
}

/// Gives each value its nearest code, and moves each min to the whole number that fits those best.
#[inline(always)]
fn fit_mins(values: &[Columns; BLOCK], mut mins: Columns, scales: Columns) -> Levels {
    let inv_scales: Columns = from_fn(|column| scales[column].recip());
    let mut sums = [0.0; BLOCK];
    let mut errors = [0.0; BLOCK];
    for values in values {
        for column in 0..BLOCK {
            let above_min = values[column] - mins[column];
            let error = above_min - nearest_code(above_min, inv_scales[column]) * scales[column];
            sums[column] += error;
            errors[column] += error * error;
        }
    }
    for column in 0..BLOCK {
        let ideal = mins[column] + sums[column] / BLOCK as f32;
        let min = between(round(ideal), -127.0, 127.0 - MAX_CODE * scales[column]);
        let shift = min - mins[column];
        errors[column] += shift * (shift * BLOCK as f32 - 2.0 * sums[column]);
        mins[column] = min;
    }
    Levels { mins, scales, errors }
}
