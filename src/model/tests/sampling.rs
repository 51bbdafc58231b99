//! Checks the candle back end's sampler against the CPU's, and the statistics of its dropout.

use candle_core::Tensor;
use rand::Rng;

use super::{assert_close, device_ops, flat_values, random_tensor};
use crate::model::Precision;
use crate::model::backend::candle::CandleBackend;
use crate::model::backend::cpu::CpuBackend;
use crate::model::backend::sampling::{
    SampleRequest, SampleRequests, SampledToken, SamplingParams,
};
use crate::model::backend::{Backend, DropoutMask};
use crate::random::Seed;

/// The tests' rows have 3000 logits, so the last 100 are padding that must never be sampled.
const VOCAB_SIZE: usize = 2900;

fn candle_backends() -> impl Iterator<Item = CandleBackend> {
    device_ops(Precision::F32).into_iter().map(CandleBackend::new)
}

fn sample(
    backend: &impl Backend,
    logits: &Tensor,
    requests: &[SampleRequest],
    record_stats: bool,
) -> Option<Vec<SampledToken>> {
    let requests = SampleRequests { requests, vocab_size: VOCAB_SIZE, record_stats };
    backend.sample(&backend.to_matrix(logits).unwrap(), &requests).unwrap()
}

fn params(temperature: f64, top_k: usize, top_p: f64) -> SamplingParams {
    SamplingParams { temperature, top_k, top_p }
}

/// Makes `per_row` requests for each row, which take turns through `params`.
fn make_requests(rows: usize, per_row: usize, params: &[SamplingParams]) -> Vec<SampleRequest> {
    let mut rng = Seed::new(0).rng();
    (0..rows * per_row)
        .map(|index| SampleRequest {
            row: index / per_row,
            sampling: params[index % params.len()],
            uniform: rng.random(),
        })
        .collect()
}

/// Returns every log-probability and entropy that was recorded.
fn recorded_numbers(sampled: &[SampledToken]) -> Vec<f32> {
    let mut numbers = vec![];
    for token in sampled {
        numbers.push(token.log_prob);
        if let Some(stats) = token.stats {
            numbers.extend([stats.log_prob, stats.entropy]);
        }
    }
    numbers
}

#[test]
fn candle_samples_the_tokens_that_the_cpu_samples() {
    let logits = (random_tensor("logits", &[5, 3000]).powf(9.0).unwrap() * 12.0).unwrap();
    let never_greedy =
        [params(0.6, 20, 0.95), params(1.0, 3, 1.0), params(1.5, 5000, 0.5), params(0.8, 0, 1.0)];
    let partly_greedy = [params(0.0, 0, 1.0), params(0.7, 0, 1.0)];
    for (params, record_stats) in [(&never_greedy[..], true), (&partly_greedy[..], false)] {
        let requests = make_requests(5, 120, params);
        let expected = sample(&CpuBackend::fastest(), &logits, &requests, record_stats).unwrap();
        for backend in candle_backends() {
            let actual = sample(&backend, &logits, &requests, record_stats).unwrap();
            let token = |sampled: &SampledToken| sampled.token;
            assert!(actual.iter().map(token).eq(expected.iter().map(token)));
            assert_close(&recorded_numbers(&actual), &recorded_numbers(&expected), 1e-4);
        }
    }
}

#[test]
fn the_kernel_samples_as_the_cpu_does_among_ties_and_with_top_p_alone() {
    let smooth = (random_tensor("logits", &[3, 3000]) * 5.0).unwrap();
    let requests = make_requests(
        3,
        20,
        &[params(0.0, 0, 1.0), params(0.7, 0, 0.6), params(1.0, 700, 1.0), params(1.0, 9, 0.9)],
    );
    for logits in [smooth.round().unwrap(), smooth] {
        let tokens = |sampled: Option<Vec<SampledToken>>| {
            Vec::from_iter(sampled.unwrap().iter().map(|sampled| sampled.token))
        };
        let expected = tokens(sample(&CpuBackend::fastest(), &logits, &requests, false));
        // The first two are the emulated kernel, with its threads in both orders.
        for backend in candle_backends().take(2) {
            assert_eq!(tokens(sample(&backend, &logits, &requests, false)), expected);
        }
    }
}

#[test]
fn top_p_alone_keeps_the_nucleus_in_its_own_proportions() {
    let mut row = vec![-30.0f32; 3000];
    for (token, weight) in
        [(2899, 0.4f32), (5, 0.25), (130, 0.15), (131, 0.12), (700, 0.08), (2950, 9.0)]
    {
        row[token] = weight.ln();
    }
    let logits = Tensor::from_vec(row, (1, 3000), &candle_core::Device::Cpu).unwrap();
    let requests = make_requests(1, 4000, &[params(1.0, 0, 0.75)]);
    for backend in candle_backends() {
        let sampled = sample(&backend, &logits, &requests, false).unwrap();
        let count = |token| sampled.iter().filter(|sampled| sampled.token == token).count() as f32;
        let counts = [2899, 5, 130].map(count);
        assert_eq!(counts.iter().sum::<f32>(), 4000.0);
        assert_close(&counts, &[2000.0, 1250.0, 750.0], 0.05);
    }
}

#[test]
fn nan_logits_give_no_token() {
    // The logarithm of each negative value is NaN.
    let logits = random_tensor("logits", &[1, 3000]).log().unwrap();
    let requests = make_requests(1, 1, &[params(1.0, 0, 0.9)]);
    assert!(sample(&CpuBackend::fastest(), &logits, &requests, false).is_none());
    assert!(candle_backends().all(|backend| sample(&backend, &logits, &requests, false).is_none()));
}

#[test]
fn dropout_keeps_the_mean_of_each_row_and_column_and_treats_neighbours_independently() {
    for backend in candle_backends() {
        let ones = backend
            .add_bias(backend.zeros(600, 500).unwrap(), &backend.constant_row(500, 1.0).unwrap())
            .unwrap();
        let factors = backend.dropout(&ones, DropoutMask { rate: 0.25, seed: 7 }, None).unwrap();
        for dim in [0, 1] {
            let means = flat_values(&factors.mean(dim).unwrap());
            assert!(means.iter().filter(|mean| (**mean - 1.0).abs() > 0.1).count() <= 3);
            let shifted = |by| factors.narrow(dim, by, 499).unwrap();
            let neighbour_products = (shifted(0) * shifted(1)).unwrap();
            assert_close(&flat_values(&neighbour_products.mean_all().unwrap()), &[1.0], 0.01);
        }
    }
}
