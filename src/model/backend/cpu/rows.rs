//! Arithmetic on one row, in loops that the compiler vectorises. A sum runs in sixteen lanes by
//! position, so its rounding depends on the row alone.

use super::isa::vectorised;
use super::matrix::LANES;

/// e^x within a few units in the last place. It is 0 below -60, which keeps slow subnormal numbers
/// out of later products.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding this rounds to a whole number, and leaves that number in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    let bounded = if x > 88.0 { 88.0 } else { x };
    let shifted = bounded * std::f32::consts::LOG2_E + ROUNDER;
    let twos = shifted - ROUNDER;
    let r = bounded - twos * LN_2_HIGH - twos * LN_2_LOW;
    let series = 1.0 / 24.0 + r * (1.0 / 120.0 + r * (1.0 / 720.0));
    let series = 1.0 + r * (1.0 + r * (0.5 + r * (1.0 / 6.0 + r * series)));
    let power = f32::from_bits(shifted.to_bits().wrapping_add(127) << 23);
    if x < -60.0 { 0.0 } else { series * power }
}

#[inline(always)]
fn fold(
    row: &[f32],
    start: f32,
    add: impl Fn(f32, f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; LANES];
    let (whole, rest) = row.as_chunks::<LANES>();
    for chunk in whole {
        for lane in 0..LANES {
            lanes[lane] = add(lanes[lane], chunk[lane]);
        }
    }
    let rest = rest.iter().fold(start, |sum, &value| add(sum, value));
    let half: [f32; 8] = std::array::from_fn(|lane| join(lanes[lane], lanes[lane + 8]));
    let quarter: [f32; 4] = std::array::from_fn(|lane| join(half[lane], half[lane + 4]));
    quarter.into_iter().fold(rest, join)
}

#[inline(always)]
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut lanes = [0.0; LANES];
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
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
        || fold(row, f32::NEG_INFINITY, larger, larger),
    )
}

/// The logarithm of the sum of `exp(scale * value)`, for a positive `scale`.
pub fn log_sum_exp(row: &[f32], scale: f32) -> f32 {
    let top = max(row);
    let sum = vectorised(
        #[inline(always)]
        || {
            fold(
                row,
                0.0,
                #[inline(always)]
                |sum, value| sum + exp((value - top) * scale),
                |a, b| a + b,
            )
        },
    );
    top * scale + sum.ln()
}

/// The mean of the logits under `softmax(scale * row)`, given the row's `log_sum_exp`.
pub fn mean_logit(row: &[f32], scale: f32, normaliser: f32) -> f32 {
    vectorised(
        #[inline(always)]
        || {
            fold(
                row,
                0.0,
                #[inline(always)]
                |sum, value| sum + value * exp(value * scale - normaliser),
                |a, b| a + b,
            )
        },
    )
}

/// Turns `scale * row` into probabilities, and returns its `log_sum_exp`.
pub fn softmax(row: &mut [f32], scale: f32) -> f32 {
    let top = max(row);
    vectorised(
        #[inline(always)]
        || {
            for value in row.iter_mut() {
                *value = exp((*value - top) * scale);
            }
            let sum = fold(row, 0.0, |a, b| a + b, |a, b| a + b);
            let share = sum.recip();
            for value in row.iter_mut() {
                *value *= share;
            }
            top * scale + sum.ln()
        },
    )
}

/// Turns the gradient of `softmax(scale * x)` into the gradient of `x`.
pub fn softmax_backward(probabilities: &[f32], gradient: &mut [f32], scale: f32) {
    vectorised(
        #[inline(always)]
        || {
            let mean = dot(probabilities, gradient);
            for (gradient, probability) in gradient.iter_mut().zip(probabilities) {
                *gradient = (*gradient - mean) * probability * scale;
            }
        },
    );
}

pub fn add(onto: &mut [f32], x: &[f32]) {
    vectorised(
        #[inline(always)]
        || onto.iter_mut().zip(x).for_each(|(sum, x)| *sum += x),
    );
}

pub fn scale(row: &mut [f32], factor: f32) {
    vectorised(
        #[inline(always)]
        || row.iter_mut().for_each(|value| *value *= factor),
    );
}

#[inline(always)]
fn inverse_rms(x: &[f32], epsilon: f32) -> f32 {
    (dot(x, x) / x.len() as f32 + epsilon).sqrt().recip()
}

pub fn rms_norm(out: &mut [f32], x: &[f32], gain: &[f32], epsilon: f32) {
    vectorised(
        #[inline(always)]
        || {
            let inverse = inverse_rms(x, epsilon);
            for ((out, x), gain) in out.iter_mut().zip(x).zip(gain) {
                *out = x * inverse * gain;
            }
        },
    );
}

pub fn rms_norm_backward(onto: &mut [f32], x: &[f32], gain: &[f32], epsilon: f32, dy: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let inverse = inverse_rms(x, epsilon);
            let mut lanes = [0.0; LANES];
            for ((x, gain), dy) in x.chunks(LANES).zip(gain.chunks(LANES)).zip(dy.chunks(LANES)) {
                for (((sum, x), gain), dy) in lanes.iter_mut().zip(x).zip(gain).zip(dy) {
                    *sum += x * gain * dy;
                }
            }
            let along = lanes.iter().sum::<f32>() * inverse * inverse / x.len() as f32;
            for (((sum, x), gain), dy) in onto.iter_mut().zip(x).zip(gain).zip(dy) {
                *sum += (dy * gain - x * along) * inverse;
            }
        },
    );
}

pub fn swiglu(out: &mut [f32], gate: &[f32], up: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for ((out, gate), up) in out.iter_mut().zip(gate).zip(up) {
                *out = gate / (1.0 + exp(-gate)) * up;
            }
        },
    );
}

/// Replaces `gate` and `up` with their gradients.
pub fn swiglu_backward(gate: &mut [f32], up: &mut [f32], dy: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
                let sigmoid = (1.0 + exp(-*gate)).recip();
                let silu = *gate * sigmoid;
                *gate = dy * *up * (sigmoid + silu * (1.0 - sigmoid));
                *up = dy * silu;
            }
        },
    );
}

/// `turns` holds a cosine for each pair of a head's two halves, and then the sines.
pub fn rotate(heads: &mut [f32], turns: &[f32], direction: f32) {
    let (cos, sin) = turns.split_at(turns.len() / 2);
    vectorised(
        #[inline(always)]
        || {
            for head in heads.chunks_exact_mut(turns.len()) {
                let (first, second) = head.split_at_mut(cos.len());
                for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                    let sin = sin * direction;
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        },
    );
}
