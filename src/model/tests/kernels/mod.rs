//! Compares the kernels of every instruction set of this CPU, and those of a GPU, with each other and
//! with candle's own operations.

mod attention;
mod delta_net;
mod gemm;
mod rowwise;

use candle_core::{DType, Tensor};

use super::family_configs::family_configs;
use super::{
    assert_close, completion_sequence, composed_ops, device_ops, flat_values, random_tensor,
    random_tokens,
};
use crate::model::backend::candle::CandleBackend;
use crate::model::backend::cpu::CpuBackend;
use crate::model::backend::recurrent::DeltaRuleInputs;
use crate::model::backend::{Backend, DropoutMask, KvCache, Precision};
use crate::model::batch::{KvSlots, RowToken, TokenBatch};
use crate::model::config::{Activation, AttentionConfig, DeltaNetConfig, ResidualConfig};
use crate::model::pack::{PackLimits, pack_sequences};

/// The sizes of a linear layer and of its batch.
#[derive(Clone, Copy)]
struct GemmShape {
    rows: usize,
    in_features: usize,
    out_features: usize,
}

/// These fall on either side of every tile size and block size.
const SHAPES: [GemmShape; 9] = [
    GemmShape { rows: 1, in_features: 1, out_features: 1 },
    GemmShape { rows: 1, in_features: 577, out_features: 99 },
    GemmShape { rows: 2, in_features: 15, out_features: 33 },
    GemmShape { rows: 3, in_features: 64, out_features: 16 },
    GemmShape { rows: 5, in_features: 17, out_features: 49 },
    GemmShape { rows: 7, in_features: 769, out_features: 31 },
    GemmShape { rows: 13, in_features: 33, out_features: 1601 },
    GemmShape { rows: 97, in_features: 1601, out_features: 47 },
    GemmShape { rows: 205, in_features: 130, out_features: 290 },
];

fn candle_on_cpu() -> CandleBackend {
    CandleBackend::new(composed_ops())
}

/// bf16 has eight bits, and a result may have been rounded to it a few times.
const BF16_TOLERANCE: f32 = 0.02;

/// Asserts that `run` gives `expected` on each of `device_ops`. `tolerance` is for f32 activations.
fn assert_devices_give(
    expected: &[Tensor],
    precision: Precision,
    tolerance: f32,
    run: impl Fn(&CandleBackend) -> Vec<Tensor>,
) {
    for ops in device_ops(precision) {
        let tolerance = if ops.activation_dtype() == DType::BF16 {
            tolerance.max(BF16_TOLERANCE)
        } else {
            tolerance
        };
        assert_all_close(&run(&CandleBackend::new(ops)), expected, tolerance);
    }
}

/// Returns values that bf16 holds exactly, in the dtype in which the back end has its activations.
fn activations<B: Backend>(backend: &B, name: &str, shape: [usize; 2], spread: f64) -> B::Matrix {
    let values = backend.to_matrix(&(random_tensor(name, &shape) * spread).unwrap()).unwrap();
    backend.widen_bf16(&backend.to_bf16(&values).unwrap()).unwrap()
}

/// Returns a batch whose sequences share prefixes. Two of its segments have a single token.
fn forked_batch(longest: usize) -> TokenBatch {
    let prefix = random_tokens(1, 19);
    let sequences = [
        completion_sequence(&prefix, &random_tokens(2, longest)),
        completion_sequence(&prefix, &random_tokens(3, 34)),
        completion_sequence(&prefix[..3], &[5, 6]),
        completion_sequence(&[1], &[2]),
    ];
    let limits = PackLimits { max_tokens: 1024, max_short_context: usize::MAX };
    pack_sequences(&sequences.each_ref(), limits).remove(0).batch
}

/// Returns batches that prefill a prompt, fork it, decode, reuse a slot, and then continue a slot and
/// fork it in one batch.
fn decoding_batches(prompt_len: usize) -> [TokenBatch; 6] {
    let mut slots = KvSlots::default();
    let mut batches: [TokenBatch; 6] = Default::default();
    let prompt = slots.open(None, false);
    batches[0].push(&mut slots, prompt, &random_tokens(1, prompt_len));
    let forks = [0; 2].map(|_| slots.open(Some(prompt), false));
    for (batch, lengths) in batches[1..].iter_mut().zip([[1, 17], [1, 1]]) {
        for (slot, length) in forks.into_iter().zip(lengths) {
            batch.push(&mut slots, slot, &random_tokens(2, length));
        }
    }
    slots.release(forks[1]);
    let reused = slots.open(None, false);
    batches[3].push(&mut slots, reused, &[7]);
    batches[3].push(&mut slots, forks[0], &[8, 9]);
    batches[4].push(&mut slots, forks[0], &[7]);
    let child = slots.open(Some(forks[0]), false);
    batches[4].push(&mut slots, child, &[8]);
    batches[5].push(&mut slots, child, &[9]);
    batches
}

fn assert_all_close(actual: &[Tensor], expected: &[Tensor], tolerance: f32) {
    assert_eq!(actual.len(), expected.len());
    for (actual, expected) in actual.iter().zip(expected) {
        assert_close(&flat_values(actual), &flat_values(expected), tolerance);
    }
}
