use super::*;
use crate::model::network::{BackwardOptions, Dropout, LossGrad};
use crate::model::pack::{TargetToken, pack_sequences};

/// Rows that share prefixes to several depths; one is a prefix of another, and one is long.
fn rows() -> Vec<Sequence> {
    let (stem, long) = (tokens(1, 9), tokens(2, 150));
    vec![
        sequence(&stem, &long),
        sequence(&stem, &long[..5]),
        sequence(&stem[..4], &tokens(3, 21)),
        sequence(&[3], &[8]),
    ]
}

fn weight(target: &TargetToken) -> f32 {
    [0.05, -1.0, 0.3, 2.0][target.sequence]
}

/// A weighted sum of log-probabilities, and its gradient.
fn learn(
    network: &dyn Network,
    all_weights: bool,
    dropout: Option<Dropout>,
    pack_size: usize,
) -> (f64, Tensors) {
    learn_with(network, (all_weights, false), dropout, pack_size)
}

fn learn_with(
    network: &dyn Network,
    (all_weights, recompute): (bool, bool),
    dropout: Option<Dropout>,
    pack_size: usize,
) -> (f64, Tensors) {
    let loss = LossGrad {
        temperature: 0.8,
        log_prob_grad: &|target, _| weight(target),
        logits_grad: None,
    };
    let (mut sum, mut gradients) = (0.0, Tensors::new());
    for pack in pack_sequences(&Vec::from_iter(&rows()), pack_size) {
        let log_probs = network
            .forward_backward(
                &pack,
                &BackwardOptions {
                    train_all_weights: all_weights,
                    checkpointing: recompute,
                    dropout,
                    loss,
                },
                &mut gradients,
            )
            .unwrap();
        sum += pack
            .targets
            .iter()
            .zip(log_probs)
            .map(|(target, log_prob)| f64::from(weight(target) * log_prob))
            .sum::<f64>();
    }
    (sum, gradients)
}

/// Moves each tensor a little along its gradient, and compares the change of `loss`.
fn check(weights: &Tensors, gradients: &Tensors, mut loss: impl FnMut(Tensors) -> f64) {
    const STEP: f64 = 5e-3;
    for (name, tensor) in weights {
        let gradient = gradients[name].to_device(tensor.device()).unwrap();
        let norm =
            values(&gradient).iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
        let [up, down] = [STEP, -STEP].map(|step| {
            let mut moved = weights.clone();
            moved.insert(name.clone(), (tensor + (&gradient * (step / norm)).unwrap()).unwrap());
            loss(moved)
        });
        let measured = (up - down) / (2.0 * STEP);
        assert!(
            (measured - norm).abs() < 0.01 * norm + 5e-3,
            "{name}: {norm}, and {measured} by differences"
        );
    }
}

#[test]
fn adapter_gradients_agree_with_finite_differences_with_and_without_dropout() {
    let model = Tiny::new("qwen2");
    let adapter = model.adapter();
    for mut network in model.exact_networks() {
        for dropout in [None, Some(Dropout { rate: 0.3, seed: Seed::new(1) })] {
            network.set_adapter(&adapter).unwrap();
            let (_, gradients) = learn(&*network, false, dropout, 1024);
            assert!(gradients.keys().eq(adapter.tensors.keys()));
            check(&adapter.tensors, &gradients, |tensors| {
                network.set_adapter(&Adapter { tensors, ..adapter }).unwrap();
                learn(&*network, false, dropout, 1024).0
            });
        }
    }
}

#[test]
fn base_gradients_agree_with_finite_differences() {
    for family in ["llama", "qwen2", "qwen3"] {
        let stored = Tiny::new(family);
        let (config, weights) = (stored.stored().config, stored.stored().merged_weights().unwrap());
        let run = |weights: Tensors| {
            let network =
                device().load(&config, Precision::F32, &|name| Ok(weights[name].clone())).unwrap();
            learn(&*network, true, None, 1024)
        };
        check(&weights, &run(weights.clone()).1, |weights| run(weights).0);
    }
}

#[test]
fn every_back_end_gives_the_portable_gradients_whether_or_not_prefixes_are_shared() {
    for (family, precision, tolerance) in [
        ("qwen2", Precision::F32, 1e-4),
        ("qwen2", Precision::Bf16, 0.05),
        ("qwen3", Precision::F32, 1e-4),
    ] {
        let model = Tiny::new(family);
        let mut networks = model.networks(&model.stored().merged_weights().unwrap(), precision);
        networks.iter_mut().for_each(|network| network.set_adapter(&model.adapter()).unwrap());
        let (_, expected) = learn(&*networks[0], true, None, 1);
        for network in networks {
            let (_, found) = learn(&*network, true, None, 1024);
            expected.iter().for_each(|(name, expected)| {
                assert_close(&values(&found[name]), &values(expected), tolerance)
            });
        }
    }
}

#[test]
fn gradients_are_the_same_bytes_on_any_number_of_threads() {
    let model = Tiny::new("llama");
    let mut network = model.on_the_cpu().network;
    network.set_adapter(&model.adapter()).unwrap();
    let on = |threads| {
        on_threads(threads, || {
            Vec::from_iter(learn(&*network, true, None, 1024).1.values().map(values))
        })
    };
    assert!(on(1) == on(2) && on(1) == on(5));
}

#[test]
fn running_each_layer_again_gives_the_very_same_gradients() {
    let (model, dropout) = (Tiny::new("qwen3"), Some(Dropout { rate: 0.3, seed: Seed::new(1) }));
    for mut network in model.exact_networks() {
        network.set_adapter(&model.adapter()).unwrap();
        for all_weights in [false, true] {
            let [kept, again] = [false, true].map(|recompute| {
                Vec::from_iter(
                    learn_with(&*network, (all_weights, recompute), dropout, 1024)
                        .1
                        .values()
                        .map(values),
                )
            });
            assert!(kept == again);
        }
    }
}
