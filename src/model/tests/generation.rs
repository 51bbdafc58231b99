//! Tests that generation is reproducible, agrees with scoring, and stops where it should.

use super::*;
use crate::model::generate::{BatchSettings, Completion, GenerationRequest, SamplingParams};
use crate::model::score::{WantedScores, score};

pub(super) fn generate(
    model: &Model,
    prompts: &[Vec<u32>],
    samples: usize,
    temperature: f64,
    stop: &[String],
) -> Vec<Completion> {
    let sampling = SamplingParams { temperature, top_k: 0, top_p: 1.0 };
    let mut requests = vec![];
    for prompt in prompts {
        for sample_index in 0..samples {
            requests.push(GenerationRequest {
                prompt,
                eos_tokens: &[0],
                choices: None,
                sampling,
                sample_index,
            });
        }
    }
    let settings =
        BatchSettings { seed: Seed::new(0), max_new_tokens: 24, stop, record_stats: true };
    model.generate(&requests, &settings, &mut |_| ()).unwrap()
}

/// Returns more prompts than fit in one batch, with shared prefixes and many different lengths.
pub(super) fn prompts() -> Vec<Vec<u32>> {
    (0..60)
        .map(|index| {
            [random_tokens(0, index % 4 * 9), random_tokens(index as u64 + 1, 1 + index % 7)]
                .concat()
        })
        .collect()
}

#[test]
fn samples_depend_on_neither_their_batch_nor_the_threads() {
    let model = TinyModel::new("qwen2").cpu_model();
    let prompts = prompts();
    let together = on_threads(2, || generate(&model, &prompts, 3, 0.4, &[]));
    assert!(together == on_threads(1, || generate(&model, &prompts, 3, 0.4, &[])));
    for (prompt, samples) in prompts.iter().zip(together.chunks(3)) {
        assert_eq!(generate(&model, std::slice::from_ref(prompt), 2, 0.4, &[]), samples[..2]);
    }
    assert!(together.chunks(3).any(|samples| samples[0].tokens != samples[1].tokens));
}

#[test]
fn scoring_a_sample_gives_the_log_probabilities_that_it_was_drawn_with() {
    let tiny = TinyModel::new("llama");
    let prompts = prompts();
    for network in tiny.f32_networks() {
        let model = Model { network, ..tiny.model() };
        let completions = generate(&model, &prompts, 2, 0.6, &[]);
        for (index, completion) in completions.iter().enumerate().step_by(11) {
            let sequence = completion_sequence(&prompts[index / 2], &completion.tokens);
            let log_probs_at = |temperature| {
                let scores =
                    score(&*model.network, &[&sequence], temperature, WantedScores::LogProbs);
                scores.unwrap().remove(0).log_probs
            };
            let sampled: Vec<f32> =
                completion.token_stats.iter().map(|stats| stats.log_prob).collect();
            assert_close(&sampled, &log_probs_at(0.6), 1e-4);
            assert_close(&[completion.log_prob as f32], &[log_probs_at(1.0).iter().sum()], 1e-4);
        }
    }
}

#[test]
fn a_completion_ends_after_its_stop_string_and_never_holds_an_id_without_a_token() {
    let model = TinyModel::new("llama").model();
    let prompts = prompts();
    let unstopped = generate(&model, &prompts, 1, 2.0, &[]);
    let mut all_tokens = unstopped.iter().flat_map(|completion| &completion.tokens);
    assert!(all_tokens.all(|&token| (token as usize) < model.tokenizer.vocab_size()));

    let index = unstopped.iter().position(|completion| completion.cut_off).unwrap();
    let full_text = &unstopped[index].text;
    let stop = full_text[6..9].to_owned();
    let stopped = generate(&model, &prompts, 1, 2.0, std::slice::from_ref(&stop)).remove(index);
    assert_eq!(stopped.text, full_text[..full_text.find(&stop).unwrap() + 3]);
    assert!(!stopped.cut_off);
}
