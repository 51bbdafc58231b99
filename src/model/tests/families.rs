//! Tests each family's backward pass and KV cache on every back end, without Python.

use serde_json::Value;

use super::family_configs::family_configs;
use super::generation::{generate, prompts};
use super::gradients::{
    ADAPTER_ONLY, ALL_WEIGHTS, ONE_BATCH, assert_matches_finite_differences, forward_backward,
};
use super::*;
use crate::model::families;
use crate::model::generate::{LiveBatch, LiveRequest, SamplingParams};
use crate::model::likelihood::LikelihoodScorer;
use crate::model::network::BackwardOptions;
use crate::model::score::{WantedScores, score};

/// Leaves out the multimodal configs, whose text models are there by themselves too.
fn text_configs() -> impl Iterator<Item = (&'static str, Value)> {
    family_configs().into_iter().filter(|(_, config)| config["text_config"].is_null())
}

/// Returns the families whose layers keep or share more than their own keys and values.
fn hybrid_models() -> [TinyModel; 2] {
    ["qwen3_5_text", "gemma4_text"].map(TinyModel::of_family)
}

impl TinyModel {
    /// Returns a model with random weights, for the config of this name in `family_configs`.
    pub fn of_family(name: &str) -> Self {
        Self::with_config(&family_configs().into_iter().find(|(own, _)| *own == name).unwrap().1)
    }

    /// Returns a model with random weights for whatever `config` calls for.
    fn with_config(config: &Value) -> Self {
        let tiny = Self::new("llama");
        let described = families::describe(config).unwrap();
        let random_weight = |(name, shape): (String, Vec<usize>)| {
            let offset =
                if name.ends_with("linear_attn.norm.weight") || name.ends_with("layer_scalar") {
                    1.0
                } else if name.contains("norm") {
                    1.0 - described.norm_weight_offset
                } else {
                    0.0
                };
            let weight = random_tensor(&name, &shape).affine(0.2, offset.into()).unwrap();
            (name, weight)
        };
        let weights: Tensors = described.tensor_shapes().into_iter().map(random_weight).collect();
        crate::model::safetensors::save(&weights, &tiny.folder().join("model.safetensors"))
            .unwrap();
        std::fs::write(tiny.folder().join("config.json"), config.to_string()).unwrap();
        tiny
    }
}

#[test]
fn decoding_with_the_kv_cache_equals_a_full_pass() {
    // With LongRoPE, the second prompt becomes a long input while it is continued.
    let prompts = [random_tokens(1, 2), random_tokens(2, 15), random_tokens(3, 40)];
    for (_, config) in text_configs() {
        let tiny = TinyModel::with_config(&config);
        for network in tiny.f32_networks() {
            let model = Model { network, ..tiny.model() };
            for (index, completion) in generate(&model, &prompts, 2, 1.0, &[]).iter().enumerate() {
                let so_far = |length| [&prompts[index / 2], &completion.tokens[..length]].concat();
                let passes: Vec<TokenSequence> = (completion.tokens.iter().enumerate())
                    .map(|(length, &token)| completion_sequence(&so_far(length), &[token]))
                    .collect();
                let passes: Vec<&TokenSequence> = passes.iter().collect();
                let scores = score(&*model.network, &passes, 1.0, WantedScores::LogProbs).unwrap();
                let full: Vec<f32> = scores.iter().map(|scores| scores.log_probs[0]).collect();
                let cached: Vec<f32> =
                    completion.token_stats.iter().map(|stats| stats.log_prob).collect();
                assert_close(&cached, &full, 1e-5);
            }
        }
    }
}

#[test]
fn gradients_agree_across_back_ends_and_with_finite_differences() {
    for (_, config) in text_configs() {
        let tiny = TinyModel::with_config(&config);
        let stored = tiny.stored();
        let weights = stored.merged_weights().unwrap();
        let networks = tiny.f32_networks();
        // With a limit of one token, each sequence gets a batch of its own and shares nothing.
        let expected = forward_backward(&*networks[0], ALL_WEIGHTS, 1).grads;
        for network in networks {
            let actual = forward_backward(&*network, ALL_WEIGHTS, ONE_BATCH).grads;
            for (name, expected) in &expected {
                assert_close(&flat_values(&actual[name]), &flat_values(expected), 1e-4);
            }
        }
        let mut trained = weights.clone();
        trained.retain(|name, _| !name.ends_with("layer_scalar"));
        assert_matches_finite_differences(&trained, &expected, |moved| {
            let source = |name: &str| Ok(moved.get(name).unwrap_or(&weights[name]).clone());
            let network = Device::Cpu.load(&stored.config, Precision::F32, &source).unwrap();
            forward_backward(&*network, ALL_WEIGHTS, ONE_BATCH).loss
        });
    }
}

#[test]
fn a_hybrid_models_adapter_gradients_agree_with_finite_differences_for_any_targets() {
    for tiny in hybrid_models() {
        let mut network = tiny.stored().load_base(Device::Cpu, Precision::F32).unwrap();
        // Gemma 4 shares the keys of layers 0 and 1. The second target leaves both of them frozen,
        // and the third only layer 0.
        for targets in ["", "layers.2.", "layers.1.", "model_projection"] {
            let mut adapter = tiny.adapter();
            adapter.tensors.retain(|name, _| name.contains(targets));
            if adapter.tensors.is_empty() {
                continue;
            }
            network.set_adapter(&adapter).unwrap();
            let grads = forward_backward(&*network, ADAPTER_ONLY, ONE_BATCH).grads;
            assert!(grads.keys().eq(adapter.tensors.keys()));
            assert_matches_finite_differences(&adapter.tensors, &grads, |tensors| {
                network.set_adapter(&LoraAdapter { tensors, ..adapter }).unwrap();
                forward_backward(&*network, ADAPTER_ONLY, ONE_BATCH).loss
            });
        }
    }
}

#[test]
fn checkpointing_changes_no_gradient_of_a_hybrid_model_in_any_precision() {
    for tiny in hybrid_models() {
        let weights = tiny.stored().merged_weights().unwrap();
        for precision in [Precision::F32, Precision::Bf16, Precision::Int8, Precision::Int4] {
            for mut network in tiny.networks(&weights, precision) {
                network.set_adapter(&tiny.adapter()).unwrap();
                let [kept, recomputed] = [false, true].map(|checkpointing| {
                    let options = BackwardOptions { checkpointing, ..ALL_WEIGHTS };
                    forward_backward(&*network, options, ONE_BATCH).grad_values()
                });
                assert!(kept == recomputed);
            }
        }
    }
}

#[test]
fn a_hybrid_models_rows_depend_on_neither_their_neighbours_nor_the_threads() {
    for tiny in hybrid_models() {
        let model = tiny.cpu_model();
        let prompts = prompts();
        let together = on_threads(3, || generate(&model, &prompts, 3, 0.4, &[]));
        let sequences = (together.iter().enumerate()).map(|(index, completion)| {
            completion_sequence(&prompts[index / 3], &completion.tokens)
        });
        let sequences = Vec::from_iter(sequences);
        let log_probs = |sequences: &[TokenSequence]| {
            let scores =
                score(&*model.network, &Vec::from_iter(sequences), 1.0, WantedScores::LogProbs);
            Vec::from_iter(scores.unwrap().into_iter().map(|scores| scores.log_probs))
        };
        let packed = log_probs(&sequences);
        for index in (0..prompts.len()).step_by(7) {
            let alone = on_threads(1, || generate(&model, &prompts[index..=index], 2, 0.4, &[]));
            assert_eq!(alone, together[3 * index..][..2]);
            assert_eq!(log_probs(&sequences[3 * index..][..1])[0], packed[3 * index]);
        }
        let grads_on = |threads| {
            on_threads(threads, || {
                forward_backward(&*model.network, ALL_WEIGHTS, ONE_BATCH).grad_values()
            })
        };
        assert!(grads_on(1) == grads_on(3));
    }
}

#[test]
fn a_served_hybrid_model_answers_a_continued_or_edited_conversation_as_a_fresh_one_does() {
    fn reply(batch: &mut LiveBatch<()>, prompt: &[u32]) -> (Vec<u32>, Vec<f32>) {
        let sampling = SamplingParams { temperature: 1.0, top_k: 0, top_p: 1.0 };
        let (prompt, seed) = (prompt.to_vec(), Seed::new(0));
        batch.add(
            LiveRequest {
                prompt,
                eos_tokens: vec![],
                sampling,
                seed,
                max_new_tokens: 6,
                num_top_tokens: 0,
            },
            (),
        );
        let mut tokens = vec![];
        while !batch.is_idle() {
            batch.step(|(), new| tokens.push((new.token, new.log_prob))).unwrap();
        }
        tokens.into_iter().unzip()
    }
    for tiny in hybrid_models() {
        for network in tiny.f32_networks() {
            let model = Model { network, ..tiny.model() };
            let mut batch = LiveBatch::new(&model);
            let first = random_tokens(1, 20);
            let continued =
                [first.clone(), reply(&mut batch, &first).0, random_tokens(2, 3)].concat();
            let edited = [&continued[..24], &random_tokens(3, 5)].concat();
            for prompt in [continued, edited] {
                let (tokens, log_probs) = reply(&mut batch, &prompt);
                let (fresh_tokens, fresh_log_probs) = reply(&mut LiveBatch::new(&model), &prompt);
                assert_eq!(tokens, fresh_tokens);
                assert_close(&log_probs, &fresh_log_probs, 1e-5);
            }
        }
    }
}

#[test]
fn a_hybrid_models_likelihoods_do_not_depend_on_the_lists_scored_before() {
    let header = random_tokens(1, 12);
    // The shared context grows, diverges from the one before, and shrinks.
    let contexts = [vec![], random_tokens(2, 5), random_tokens(3, 5), vec![]]
        .map(|rest| [&header[..], &rest].concat());
    for tiny in hybrid_models() {
        for network in tiny.f32_networks() {
            let mut scorer = LikelihoodScorer::new(&*network, 5);
            for context in &contexts {
                let list =
                    [4, 5, 6].map(|seed| completion_sequence(context, &random_tokens(seed, 3)));
                let scores =
                    score(&*network, &list.each_ref(), 1.0, WantedScores::LogProbs).unwrap();
                let expected = Vec::from_iter(
                    scores.iter().map(|scores| scores.log_probs.iter().sum::<f32>()),
                );
                let actual =
                    scorer.log_likelihoods(&list).unwrap().into_iter().map(|total| total as f32);
                assert_close(&Vec::from_iter(actual), &expected, 1e-5);
            }
        }
    }
}
