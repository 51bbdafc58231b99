//! Sampling on a device, against sampling in main memory.

use super::*;
use crate::model::backend::{Backend, DropoutMask};
use crate::model::generate::{SampleRequest, SampleRequests, SampledToken, SamplingParams};

const SPOKEN: usize = 2900;

fn portables() -> impl Iterator<Item = CandleBackend> {
    [Device::Portable, Device::Auto]
        .into_iter()
        .filter_map(|device| device.candle().unwrap())
        .map(CandleBackend::new)
}

fn draw(
    backend: &impl Backend,
    logits: &Tensor,
    each: &[SampleRequest],
    record: bool,
) -> Option<Vec<SampledToken>> {
    backend
        .sample(
            &backend.to_matrix(logits).unwrap(),
            &SampleRequests { requests: each, vocab_size: SPOKEN, record_stats: record },
        )
        .unwrap()
}

fn asks(rows: usize, each: usize, settings: &[(f64, usize, f64)]) -> Vec<SampleRequest> {
    let mut rng = Seed::new(0).rng();
    Vec::from_iter((0..rows * each).map(|turn| {
        let (temperature, top_k, top_p) = settings[turn % settings.len()];
        SampleRequest {
            row: turn / each,
            sampling: SamplingParams { temperature, top_k, top_p },
            uniform: rng.random(),
        }
    }))
}

#[test]
fn a_device_draws_the_tokens_that_the_cpu_draws() {
    let logits = (random("logits", &[5, 3000]).powf(9.0).unwrap() * 12.0).unwrap();
    let warm = [(0.6, 20, 0.95), (1.0, 3, 1.0), (1.5, 5000, 0.5), (0.8, 0, 1.0)];
    for (settings, record) in [(&warm[..], true), (&[(0.0, 0, 1.0), (0.7, 0, 1.0)], false)] {
        let asks = asks(5, 120, settings);
        let expected = draw(&CpuBackend::fastest(), &logits, &asks, record).unwrap();
        let figures = |all: &[SampledToken]| {
            Vec::from_iter(
                all.iter()
                    .flat_map(|one| {
                        [
                            Some(one.log_prob),
                            one.stats.map(|draw| draw.log_prob),
                            one.stats.map(|draw| draw.entropy),
                        ]
                    })
                    .flatten(),
            )
        };
        for portable in portables() {
            let found = draw(&portable, &logits, &asks, record).unwrap();
            assert!(found.iter().map(|one| one.token).eq(expected.iter().map(|one| one.token)));
            assert_close(&figures(&found), &figures(&expected), 1e-4);
        }
    }
}

#[test]
fn top_p_alone_keeps_the_nucleus_in_its_own_proportions() {
    let mut row = vec![-30.0f32; 3000];
    for (token, share) in
        [(2899, 0.4f32), (5, 0.25), (130, 0.15), (131, 0.12), (700, 0.08), (2950, 9.0)]
    {
        row[token] = share.ln();
    }
    let logits = Tensor::from_vec(row, (1, 3000), &candle_core::Device::Cpu).unwrap();
    for portable in portables() {
        let drawn = draw(&portable, &logits, &asks(1, 4000, &[(1.0, 0, 0.75)]), false).unwrap();
        let counts = [2899, 5, 130]
            .map(|token| drawn.iter().filter(|one| one.token == token).count() as f32);
        assert_eq!(counts.iter().sum::<f32>(), 4000.0);
        assert_close(&counts, &[2000.0, 1250.0, 750.0], 0.05);
    }
}

#[test]
fn logits_that_are_not_numbers_give_no_token() {
    let (logits, asks) =
        (random("logits", &[1, 3000]).log().unwrap(), asks(1, 1, &[(1.0, 0, 0.9)]));
    assert!(draw(&CpuBackend::fastest(), &logits, &asks, false).is_none());
    assert!(portables().all(|portable| draw(&portable, &logits, &asks, false).is_none()));
}

#[test]
fn dropout_on_a_device_drops_its_share_of_each_row_and_column_and_of_each_pair() {
    for portable in portables() {
        let ones = (portable.zeros(600, 500).unwrap() + 1.0).unwrap();
        let factors = portable.dropout(&ones, DropoutMask { rate: 0.25, seed: 7 }, None).unwrap();
        let neighbours = |side| {
            (factors.narrow(side, 0, 499).unwrap() * factors.narrow(side, 1, 499).unwrap()).unwrap()
        };
        for side in [0, 1] {
            let means = values(&factors.mean(side).unwrap());
            assert!(means.iter().filter(|mean| (**mean - 1.0).abs() > 0.1).count() <= 3);
            assert_close(&values(&neighbours(side).mean_all().unwrap()), &[1.0], 0.01);
        }
    }
}
