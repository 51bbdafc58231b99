//! Tests the hand-written backward pass against finite differences, and across back ends and
//! threads.

use super::*;
use crate::model::network::{BackwardOptions, LoraDropout, LossGrad};
use crate::model::pack::{TargetToken, pack_sequences};

/// All of `sequences` fit in one batch of this many tokens, and so share their prefixes.
pub(super) const ONE_BATCH: usize = 1024;

/// The loss is a weighted sum of log-probabilities.
pub(super) const ADAPTER_ONLY: BackwardOptions = BackwardOptions {
    train_all_weights: false,
    checkpointing: false,
    dropout: None,
    loss: LossGrad {
        temperature: 0.8,
        log_prob_grad: &|target, _| loss_weight(target),
        logits_grad: None,
    },
};
pub(super) const ALL_WEIGHTS: BackwardOptions =
    BackwardOptions { train_all_weights: true, ..ADAPTER_ONLY };

/// The result of a forward and backward pass over all of `sequences`.
pub(super) struct LossAndGrads {
    pub loss: f64,
    pub grads: Tensors,
}

impl LossAndGrads {
    pub fn grad_values(&self) -> Vec<Vec<f32>> {
        self.grads.values().map(flat_values).collect()
    }
}

/// Returns sequences that share prefixes to several depths. One is a prefix of another, and one is
/// long.
fn sequences() -> [TokenSequence; 4] {
    let prompt = random_tokens(1, 9);
    let long = random_tokens(2, 150);
    [
        completion_sequence(&prompt, &long),
        completion_sequence(&prompt, &long[..5]),
        completion_sequence(&prompt[..4], &random_tokens(3, 21)),
        completion_sequence(&[3], &[8]),
    ]
}

fn loss_weight(target: &TargetToken) -> f32 {
    [0.05, -1.0, 0.3, 2.0][target.sequence]
}

fn dropout() -> LoraDropout {
    LoraDropout { rate: 0.3, seed: Seed::new(1) }
}

pub(super) fn forward_backward(
    network: &dyn Network,
    options: BackwardOptions,
    max_tokens: usize,
) -> LossAndGrads {
    let mut loss = 0.0;
    let mut grads = Tensors::new();
    let limits = PackLimits { max_tokens, ..network.pack_limits() };
    for pack in pack_sequences(&sequences().each_ref(), limits) {
        let log_probs = network.forward_backward(&pack, &options, &mut grads).unwrap();
        let scored = pack.targets.iter().zip(log_probs);
        loss +=
            scored.map(|(target, log_prob)| f64::from(loss_weight(target) * log_prob)).sum::<f64>();
    }
    LossAndGrads { loss, grads }
}

/// Moves each tensor a little along its gradient, and checks that `loss` changes by the gradient's
/// norm.
pub(super) fn assert_matches_finite_differences(
    weights: &Tensors,
    grads: &Tensors,
    mut loss: impl FnMut(Tensors) -> f64,
) {
    for (name, tensor) in weights {
        let grad = grads[name].to_device(tensor.device()).unwrap();
        let norm =
            flat_values(&grad).iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        // A steep loss also curves sharply, so it gets a shorter step.
        let step = (0.02 / norm).min(5e-3);
        let [up, down] = [step, -step].map(|step| {
            let mut moved = weights.clone();
            moved.insert(name.clone(), (tensor + (&grad * (step / norm)).unwrap()).unwrap());
            loss(moved)
        });
        let measured = (up - down) / (2.0 * step);
        assert!(
            (measured - norm).abs() < 0.01 * norm + 5e-3,
            "{name}: the gradient's norm is {norm}, but finite differences give {measured}"
        );
    }
}

#[test]
fn adapter_gradients_agree_with_finite_differences_with_and_without_dropout() {
    let tiny = TinyModel::new("qwen2");
    let adapter = tiny.adapter();
    for mut network in tiny.f32_networks() {
        for dropout in [None, Some(dropout())] {
            let options = BackwardOptions { dropout, ..ADAPTER_ONLY };
            network.set_adapter(&adapter).unwrap();
            let grads = forward_backward(&*network, options, ONE_BATCH).grads;
            assert!(grads.keys().eq(adapter.tensors.keys()));
            assert_matches_finite_differences(&adapter.tensors, &grads, |tensors| {
                network.set_adapter(&LoraAdapter { tensors, ..adapter }).unwrap();
                forward_backward(&*network, options, ONE_BATCH).loss
            });
        }
    }
}

#[test]
fn every_back_end_gives_the_same_gradients_whether_or_not_prefixes_are_shared() {
    for (family, precision, tolerance) in [
        ("qwen2", Precision::F32, 1e-4),
        ("qwen2", Precision::Bf16, 0.05),
        ("qwen3", Precision::F32, 1e-4),
        ("qwen3", Precision::Int8, 0.15),
        ("llama", Precision::Int4, 0.15),
    ] {
        let tiny = TinyModel::new(family);
        let mut networks = tiny.networks(&tiny.stored().merged_weights().unwrap(), precision);
        for network in &mut networks {
            network.set_adapter(&tiny.adapter()).unwrap();
        }
        // With a limit of one token, each sequence gets a batch of its own and shares nothing.
        let expected = forward_backward(&*networks[0], ALL_WEIGHTS, 1).grads;
        for network in networks {
            let actual = forward_backward(&*network, ALL_WEIGHTS, ONE_BATCH).grads;
            for (name, expected) in &expected {
                assert_close(&flat_values(&actual[name]), &flat_values(expected), tolerance);
            }
        }
    }
}

#[test]
fn gradients_are_the_same_bytes_on_any_number_of_threads() {
    let tiny = TinyModel::new("llama");
    for precision in [Precision::Bf16, Precision::Int8, Precision::Int4] {
        let grads_on = |threads| {
            on_threads(threads, || {
                let mut network = tiny.stored().load_base(Device::Cpu, precision).unwrap();
                network.set_adapter(&tiny.adapter()).unwrap();
                forward_backward(&*network, ALL_WEIGHTS, ONE_BATCH).grad_values()
            })
        };
        assert!(grads_on(1) == grads_on(2) && grads_on(1) == grads_on(5));
    }
}

#[test]
fn activation_checkpointing_gives_the_very_same_gradients() {
    let tiny = TinyModel::new("qwen3");
    let weights = tiny.stored().merged_weights().unwrap();
    let precisions = [Precision::F32, Precision::Bf16, Precision::Int4].into_iter();
    for mut network in precisions.flat_map(|precision| tiny.networks(&weights, precision)) {
        network.set_adapter(&tiny.adapter()).unwrap();
        for base_options in [ADAPTER_ONLY, ALL_WEIGHTS] {
            let [kept, recomputed] = [false, true].map(|checkpointing| {
                let options =
                    BackwardOptions { checkpointing, dropout: Some(dropout()), ..base_options };
                forward_backward(&*network, options, ONE_BATCH).grad_values()
            });
            assert!(kept == recomputed);
        }
    }
}
