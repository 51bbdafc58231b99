//! The steps of rounding to int8 that weights and activations share. `block.rs` explains half blocks.

use std::ops::Add;

use super::block::BLOCK;

/// Adding this rounds to a whole number, and leaves that number in the low bits.
const ROUNDER: f32 = 12_582_912.0;
/// Values that are all smaller than this count as zeros, since their scale would overflow.
const MIN_MAGNITUDE: f32 = 1e-30;

#[inline(always)]
pub fn round(value: f32) -> f32 {
    value + ROUNDER - ROUNDER
}

/// Rounds to the nearest integer. Unlike `as`, it is vectorised.
#[inline(always)]
pub fn to_integer(value: f32) -> i32 {
    (value + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32
}

/// Multiplies the first `values` by as many `factors` as there are.
#[inline(always)]
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}

/// Sums `term` of each value, over each half of a block.
#[inline(always)]
pub fn sum_halves<T: Copy, Sum: Copy + Add<Output = Sum>>(
    block: &[T; BLOCK],
    term: impl Fn(T) -> Sum,
) -> [Sum; 2] {
    let lanes: [Sum; 8] = std::array::from_fn(|lane| {
        let at = |vector: usize| term(block[8 * vector + lane]);
        (at(0) + at(1)) + (at(2) + at(3))
    });
    // Without this barrier, the compiler vectorises the caller's loop instead, with slow gathers.
    let [a, b, c, d, e, f, g, h] = std::hint::black_box(lanes);
    [(a + b) + (e + f), (c + d) + (g + h)]
}

/// Returns the largest factor that keeps `values` within ±127, the norm of each half block within
/// `max_norm`, and the sum of each pair within `max_pair_sum`. It is NaN if any value is not finite.
#[inline(always)]
pub fn largest_factor(values: &[f32], max_norm: f32, max_pair_sum: f32) -> f32 {
    // As integers, the bits of magnitudes have the same order, and NaN is the largest.
    let magnitude = |value: f32| value.abs().to_bits() as i32;
    let largest = values.iter().fold(0, |largest, &value| largest.max(magnitude(value)));
    let largest = f32::from_bits(largest as u32);
    if !largest.is_finite() {
        return f32::NAN;
    }
    let factor = 127.0 / largest.max(MIN_MAGNITUDE);

    let mut pair_sum = 0;
    for [first, second] in values.as_chunks::<2>().0 {
        pair_sum = pair_sum.max(magnitude(first + second));
    }
    let mut square_norm = 0;
    for block in values.as_chunks::<BLOCK>().0 {
        let [first, second] = sum_halves(
            block,
            #[inline(always)]
            |value| (value * factor) * (value * factor),
        );
        square_norm = square_norm.max(magnitude(first)).max(magnitude(second));
    }
    let norm = f32::from_bits(square_norm as u32).sqrt();
    factor.min(factor * (max_norm / norm)).min(max_pair_sum / f32::from_bits(pair_sum as u32))
}
