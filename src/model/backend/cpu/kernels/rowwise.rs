//! Kernels that work on one row, in loops that the compiler vectorises.
//!
//! All slices given to a function have one value for each column, unless its comment says otherwise.
//! `x` is the input and `y` the output, and `dx` and `dy` are their gradients.
//!
//! A sum is kept in `LANES` partial sums by position, so its rounding depends on the row alone.

use super::panel::{bf16_pair, widen_pair};
use crate::model::backend::cpu::support::isa::{LANES, vectorised};

/// Returns e^x within a few units in the last place. It returns 0 below -60, which keeps slow
/// subnormal numbers out of later products.
///
/// It writes `x = exponent * ln 2 + r`, so that `e^x = 2^exponent * e^r`, and takes e^r from its series.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let exponent = shifted - ROUNDER;
    let r = bounded - exponent * LN_2_HIGH - exponent * LN_2_LOW;
    let series = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * series)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power }
}

/// Folds `row` into `LANES` partial results with `add`, and combines those with `merge`.
#[inline(always)]
fn fold_lanes(
    row: &[f32],
    start: f32,
    add: impl Fn(f32, f32) -> f32,
    merge: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let (whole, rest) = row.as_chunks::<LANES>();
    for chunk in whole {
        for lane in 0..LANES {
            lanes[lane] = add(lanes[lane], chunk[lane]);
        }
    }
    let rest = rest.iter().fold(start, |sum, &value| add(sum, value));
    let half: [f32; 8] = std::array::from_fn(|lane| merge(lanes[lane], lanes[lane + 8]));
    let quarter: [f32; 4] = std::array::from_fn(|lane| merge(half[lane], half[lane + 4]));
    quarter.into_iter().fold(rest, merge)
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    let (a, a_rest) = a.as_chunks::<LANES>();
    let (b, b_rest) = b.as_chunks::<LANES>();
    for (a, b) in a.iter().zip(b) {
        for lane in 0..LANES {
            lanes[lane] += a[lane] * b[lane];
        }
    }
    lanes.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

pub fn max(row: &[f32]) -> f32 {
    let larger = |a: f32, b: f32| if a > b { a } else { b };
    vectorised(
        #[inline(always)]
        || fold_lanes(row, f32::NEG_INFINITY, larger, larger),
    )
}

/// Returns `ln(sum(exp(scale * row)))`. `scale` must be positive.
pub fn log_sum_exp(row: &[f32], scale: f32) -> f32 {
    let max_value = max(row);
    let sum = vectorised(
        #[inline(always)]
        || {
            fold_lanes(
                row,
                0.0,
                #[inline(always)]
                |sum, value| sum + exp((value - max_value) * scale),
                |a, b| a + b,
            )
        },
    );
    max_value * scale + sum.ln()
}

/// Returns `sum(row * softmax(scale * row))`. `log_normalizer` must be `log_sum_exp(row, scale)`.
pub fn mean_logit(row: &[f32], scale: f32, log_normalizer: f32) -> f32 {
    vectorised(
        #[inline(always)]
        || {
            fold_lanes(
                row,
                0.0,
                #[inline(always)]
                |sum, value| sum + value * exp(value * scale - log_normalizer),
                |a, b| a + b,
            )
        },
    )
}

/// Replaces `row` with `softmax(scale * row)`, and returns `log_sum_exp(row, scale)`.
pub fn softmax(row: &mut [f32], scale: f32) -> f32 {
    let max_value = max(row);
    vectorised(
        #[inline(always)]
        || {
            for value in row.iter_mut() {
                *value = exp((*value - max_value) * scale);
            }
            let sum = fold_lanes(row, 0.0, |a, b| a + b, |a, b| a + b);
            let inv_sum = sum.recip();
            for value in row.iter_mut() {
                *value *= inv_sum;
            }
            max_value * scale + sum.ln()
        },
    )
}

/// Replaces `dy` in `grad` with `dx = (dy - dot(probs, dy)) * probs * scale`, where
/// `probs = softmax(scale * x)`.
pub fn softmax_backward(probs: &[f32], grad: &mut [f32], scale: f32) {
    vectorised(
        #[inline(always)]
        || {
            let mean = dot(probs, grad);
            for (grad, prob) in grad.iter_mut().zip(probs) {
                *grad = (*grad - mean) * prob * scale;
            }
        },
    );
}

/// Adds `x` to the start of `add_to`, which may be longer.
pub fn add(add_to: &mut [f32], x: &[f32]) {
    vectorised(
        #[inline(always)]
        || add_to.iter_mut().zip(x).for_each(|(sum, x)| *sum += x),
    );
}

/// Adds `factor * x` to `add_to`.
pub fn add_scaled(add_to: &mut [f32], x: &[f32], factor: f32) {
    vectorised(
        #[inline(always)]
        || add_to.iter_mut().zip(x).for_each(|(sum, x)| *sum += factor * x),
    );
}

pub fn scale(row: &mut [f32], factor: f32) {
    vectorised(
        #[inline(always)]
        || row.iter_mut().for_each(|value| *value *= factor),
    );
}

/// Rounds `x` to bf16, two values to a word. Any further words become zeros.
pub fn to_bf16_pairs(words: &mut [f32], x: &[f32]) {
    let (pairs, odd) = x.as_chunks::<2>();
    vectorised(
        #[inline(always)]
        || {
            for (word, [low, high]) in words.iter_mut().zip(pairs) {
                *word = f32::from_bits(bf16_pair(*low, *high));
            }
        },
    );
    words[pairs.len()..].fill(0.0);
    if let [last] = odd {
        words[pairs.len()] = f32::from_bits(bf16_pair(*last, 0.0));
    }
}

/// Undoes `to_bf16_pairs`.
pub fn from_bf16_pairs(x: &mut [f32], words: &[f32]) {
    let (pairs, odd) = x.as_chunks_mut::<2>();
    vectorised(
        #[inline(always)]
        || {
            for (pair, word) in pairs.iter_mut().zip(words) {
                *pair = widen_pair(word.to_bits());
            }
        },
    );
    if let [last] = odd {
        *last = widen_pair(words[pairs.len()].to_bits())[0];
    }
}

/// Returns `1 / sqrt(mean(x²) + eps)`.
#[inline(always)]
fn inverse_rms(x: &[f32], eps: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + eps).sqrt().recip()
}

/// Writes `y = x * inv_rms * weight`, where `inv_rms = 1 / sqrt(mean(x²) + eps)`.
pub fn rms_norm(y: &mut [f32], x: &[f32], weight: &[f32], eps: f32) {
    vectorised(
        #[inline(always)]
        || {
            let inv_rms = inverse_rms(x, eps);
            for ((y, x), weight) in y.iter_mut().zip(x).zip(weight) {
                *y = x * inv_rms * weight;
            }
        },
    );
}

/// Adds `dx = (dy * weight - x * projection) * inv_rms` to `add_to`, where
/// `projection = mean(x * weight * dy) * inv_rms²`.
pub fn rms_norm_backward(add_to: &mut [f32], x: &[f32], weight: &[f32], eps: f32, dy: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let inv_rms = inverse_rms(x, eps);
            let mut lanes = [0.0; LANES];
            for ((x, weight), dy) in x.chunks(LANES).zip(weight.chunks(LANES)).zip(dy.chunks(LANES))
            {
                for (((sum, x), weight), dy) in lanes.iter_mut().zip(x).zip(weight).zip(dy) {
                    *sum += x * weight * dy;
                }
            }
            let projection = lanes.iter().sum::<f32>() * inv_rms * inv_rms / x.len() as f32;
            for (((sum, x), weight), dy) in add_to.iter_mut().zip(x).zip(weight).zip(dy) {
                *sum += (dy * weight - x * projection) * inv_rms;
            }
        },
    );
}

/// Applies RoPE to one token's heads, in place.
///
/// ```text
/// heads       [any number of heads, head_dim]   elements i and i + rotary_dim / 2 rotate as a pair
/// cos_sin     [rotary_dim]                      the cosine of each pair's angle, and then the sines
/// direction   1.0 in the forward pass, and -1.0 in the backward pass
/// ```
pub fn apply_rope(heads: &mut [f32], head_dim: usize, cos_sin: &[f32], direction: f32) {
    let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
    vectorised(
        #[inline(always)]
        || {
            for head in heads.chunks_exact_mut(head_dim) {
                let (first, second) = head.split_at_mut(cos.len());
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                    let sin = sin * direction;
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        },
    );
}
