//! Evens out the columns of a weight before it is rounded to int4.
//!
//! Training leaves small weights in the columns whose inputs are large, above all in `v_proj`. Rounding
//! adds the same error to every column, so those would dominate the output's error. Scaling them up,
//! and their inputs down, needs no calibration data.

use std::ops::Range;

use super::block::BLOCK;

/// A column's size is estimated from about this many evenly spaced panels of rows.
const SAMPLED_PANELS: usize = 32;
/// A column's scale is its relative RMS to this power. The full power of 1 would harm `k_proj`.
const EXPONENT: f32 = 0.75;
/// This keeps a column of zeros from getting a scale of zero.
const MIN_RELATIVE_RMS: f32 = 1.0 / 16.0;

/// Returns the factor by which to divide each column of the weight, and multiply its input.
pub fn estimate<E>(
    (out_features, in_features): (usize, usize),
    read_rows: impl Fn(Range<usize>) -> Result<Vec<f32>, E>,
) -> Result<Vec<f32>, E> {
    let mut squares = vec![0.0; in_features];
    let stride = BLOCK * out_features.div_ceil(BLOCK * SAMPLED_PANELS);
    for first in (0..out_features).step_by(stride) {
        for row in read_rows(first..out_features.min(first + BLOCK))?.chunks_exact(in_features) {
            for (square, value) in squares.iter_mut().zip(row) {
                *square += value * value;
            }
        }
    }
    let mean = squares.iter().sum::<f32>() / in_features as f32;
    let scale = |square: f32| (square / mean).sqrt().max(MIN_RELATIVE_RMS).powf(EXPONENT);
    Ok(squares.into_iter().map(scale).collect())
}
