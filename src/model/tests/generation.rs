use super::*;
use crate::model::generate::{BatchSettings, Completion, GenerationRequest, SamplingParams};
use crate::model::score::{ScoreOutput, score};

fn generate(
    model: &Model,
    prompts: &[Vec<u32>],
    samples: usize,
    temperature: f64,
    stop: &[String],
) -> Vec<Completion> {
    let sampling = SamplingParams { temperature, top_k: 0, top_p: 1.0 };
    let requests = prompts.iter().flat_map(|prompt| {
        (0..samples).map(move |sample| GenerationRequest {
            prompt,
            eos_tokens: &[0],
            sampling,
            sample_index: sample,
        })
    });
    let settings =
        BatchSettings { seed: Seed::new(0), max_new_tokens: 24, stop, record_stats: true };
    model.generate(&Vec::from_iter(requests), &settings, &mut |_| ()).unwrap()
}

/// More than fit in one batch, with shared beginnings and of many lengths.
fn prompts() -> Vec<Vec<u32>> {
    (0..60)
        .map(|index| [tokens(0, index % 4 * 9), tokens(index as u64 + 1, 1 + index % 7)].concat())
        .collect()
}

#[test]
fn samples_depend_on_neither_their_batch_nor_the_threads() {
    let (model, prompts) = (Tiny::new("qwen2").on_the_cpu(), prompts());
    let together = on_threads(2, || generate(&model, &prompts, 3, 0.4, &[]));
    assert!(together == on_threads(1, || generate(&model, &prompts, 3, 0.4, &[])));
    for (prompt, samples) in prompts.iter().zip(together.chunks(3)) {
        assert_eq!(generate(&model, std::slice::from_ref(prompt), 2, 0.4, &[]), samples[..2]);
    }
    assert!(together.chunks(3).any(|samples| samples[0].tokens != samples[1].tokens));
}

#[test]
fn scoring_a_sample_gives_the_log_probabilities_that_it_was_drawn_with() {
    let (tiny, prompts) = (Tiny::new("llama"), prompts());
    for network in tiny.exact_networks() {
        let model = Model { network, ..tiny.model() };
        let completions = generate(&model, &prompts, 2, 0.6, &[]);
        for (index, completion) in completions.iter().enumerate().step_by(11) {
            let row = sequence(&prompts[index / 2], &completion.tokens);
            let at = |temperature| {
                score(&*model.network, &[&row], temperature, ScoreOutput::LogProbs)
                    .unwrap()
                    .remove(0)
                    .log_probs
            };
            assert_close(
                &Vec::from_iter(completion.token_stats.iter().map(|draw| draw.log_prob)),
                &at(0.6),
                1e-4,
            );
            assert_close(&[completion.log_prob as f32], &[at(1.0).iter().sum()], 1e-4);
        }
    }
}

#[test]
fn a_completion_ends_after_its_stop_text_and_never_holds_an_id_without_a_token() {
    let (model, prompts) = (Tiny::new("llama").model(), prompts());
    let free = generate(&model, &prompts, 1, 2.0, &[]);
    assert!(
        free.iter()
            .flat_map(|completion| &completion.tokens)
            .all(|&token| (token as usize) < model.tokenizer.vocab_size())
    );
    let (index, whole) =
        free.iter().enumerate().find(|(_, completion)| completion.cut_off).unwrap();
    let stop = whole.text[6..9].to_owned();
    let stopped = generate(&model, &prompts, 1, 2.0, std::slice::from_ref(&stop)).remove(index);
    assert_eq!(
        (stopped.text.as_str(), stopped.cut_off),
        (&whole.text[..whole.text.find(&stop).unwrap() + 3], false)
    );
}
