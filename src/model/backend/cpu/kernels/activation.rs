//! Activation functions and the soft cap, which work element by element on one row.
//!
//! `x` is the input and `y` the output, and `dx` and `dy` are their gradients.

use super::rowwise::exp;
use crate::model::backend::cpu::support::isa::vectorised;
use crate::model::backend::gelu;
use crate::model::config::Activation;

/// Writes `y = activation(gate) * up`.
pub fn glu(activation: Activation, y: &mut [f32], gate: &[f32], up: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let elements = y.iter_mut().zip(gate).zip(up);
            match activation {
                Activation::Silu => {
                    for ((y, gate), up) in elements {
                        *y = gate / (1.0 + exp(-gate)) * up;
                    }
                }
                Activation::GeluTanh => {
                    for ((y, gate), up) in elements {
                        *y = gate * gelu_sigmoid(*gate) * up;
                    }
                }
                Activation::Sigmoid => {
                    for ((y, gate), up) in elements {
                        *y = up / (1.0 + exp(-gate));
                    }
                }
            }
        },
    );
}

/// Replaces `gate` with its gradient `dy * up * activation'(gate)`, and `up` with
/// `dy * activation(gate)`.
pub fn glu_backward(activation: Activation, gate: &mut [f32], up: &mut [f32], dy: &[f32]) {
    vectorised(
        #[inline(always)]
        || {
            let elements = gate.iter_mut().zip(up).zip(dy);
            match activation {
                Activation::Silu => {
                    for ((gate, up), dy) in elements {
                        let sigmoid = (1.0 + exp(-*gate)).recip();
                        let silu = *gate * sigmoid;
                        *gate = dy * *up * (sigmoid + silu * (1.0 - sigmoid));
                        *up = dy * silu;
                    }
                }
                Activation::GeluTanh => {
                    for ((gate, up), dy) in elements {
                        let sigmoid = gelu_sigmoid(*gate);
                        let activated = *gate * sigmoid;
                        let inner_grad = gelu::LINEAR + 3.0 * gelu::CUBIC * *gate * *gate;
                        *gate = dy * *up * (sigmoid + activated * (1.0 - sigmoid) * inner_grad);
                        *up = dy * activated;
                    }
                }
                Activation::Sigmoid => {
                    for ((gate, up), dy) in elements {
                        let sigmoid = (1.0 + exp(-*gate)).recip();
                        *gate = dy * *up * sigmoid * (1.0 - sigmoid);
                        *up = dy * sigmoid;
                    }
                }
            }
        },
    );
}

/// Returns `gelu(x) / x`.
#[inline(always)]
fn gelu_sigmoid(x: f32) -> f32 {
    (1.0 + exp(-x * (gelu::LINEAR + gelu::CUBIC * x * x))).recip()
}

/// Replaces `row` with `cap * tanh(scale * row / cap)`.
pub fn softcap(row: &mut [f32], scale: f32, cap: f32) {
    let factor = scale / cap;
    vectorised(
        #[inline(always)]
        || {
            for value in row {
                *value = cap * tanh(*value * factor);
            }
        },
    );
}

/// Replaces `dy` in `grad` with `dx`, where `y = cap * tanh(x / cap)`.
pub fn softcap_backward(y: &[f32], cap: f32, grad: &mut [f32]) {
    let inv_cap = cap.recip();
    vectorised(
        #[inline(always)]
        || {
            for (grad, y) in grad.iter_mut().zip(y) {
                *grad *= 1.0 - (y * inv_cap) * (y * inv_cap);
            }
        },
    );
}

/// Near 0 this uses the series, because the formula in `exp` loses digits there.
#[inline(always)]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let tail = 2.0 / 15.0 + square * (-17.0 / 315.0 + square * (62.0 / 2835.0));
    let series = x * (1.0 + square * (-1.0 / 3.0 + square * tail));
    if square < 0.09 { series } else { 1.0 - 2.0 / (exp(2.0 * x) + 1.0) }
}
