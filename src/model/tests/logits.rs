//! Tests the decoder's forward pass, against candle-transformers among other things.

use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2, qwen3};

use super::*;
use crate::model::batch::{KvSlots, TokenBatch};
use crate::model::score::{WantedScores, score};

/// Returns candle-transformers' logits after the last of `tokens`.
fn reference_logits(family: &str, tokens: &[u32]) -> Vec<f32> {
    let config = tiny::config(family);
    let weights = VarBuilder::from_tensors(tiny::weights(&config), DType::F32, &Device::Cpu);
    let input = Tensor::new(tokens, &Device::Cpu).unwrap().unsqueeze(0).unwrap();
    if family == "qwen3" {
        let mut model =
            qwen3::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)
                .unwrap();
        return flat_values(&model.forward(&input, 0).unwrap());
    }
    if family == "qwen2" {
        let mut model =
            qwen2::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)
                .unwrap();
        return flat_values(&model.forward(&input, 0).unwrap());
    }
    let config = serde_json::from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
    let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu).unwrap();
    flat_values(
        &llama::Llama::load(weights, &config).unwrap().forward(&input, 0, &mut cache).unwrap(),
    )
}

/// Returns the logits after each prompt. The prompts share batches, with `stride` tokens of each in
/// a step.
fn logits(network: &dyn Network, prompts: &[&[u32]], stride: usize) -> Vec<Vec<f32>> {
    let mut session = network.decode_session();
    let mut slots = KvSlots::default();
    let prompt_slots: Vec<usize> = prompts.iter().map(|_| slots.open(None, false)).collect();
    let mut last_logits = vec![vec![]; prompts.len()];
    for step in 0.. {
        let mut batch = TokenBatch::default();
        let mut prompts_in_batch = vec![];
        let mut last_rows = vec![];
        for (index, prompt) in prompts.iter().enumerate() {
            if let Some(chunk) = prompt.chunks(stride).nth(step) {
                prompts_in_batch.push(index);
                last_rows.push(batch.push(&mut slots, prompt_slots[index], chunk).end - 1);
            }
        }
        if last_rows.is_empty() {
            break;
        }
        let logits = session.logits(&batch, &last_rows).unwrap().to_vec2().unwrap();
        for (index, row) in prompts_in_batch.into_iter().zip(logits) {
            last_logits[index] = row;
        }
    }
    last_logits
}

#[test]
fn prompts_in_one_batch_get_candle_transformers_logits_with_and_without_the_cache() {
    let prompts = [random_tokens(1, 2), random_tokens(2, 9), random_tokens(3, 70)];
    for family in ["llama", "qwen2", "qwen3"] {
        let expected = prompts.each_ref().map(|prompt| reference_logits(family, prompt));
        for network in TinyModel::new(family).f32_networks() {
            for stride in [100, 7, 1] {
                let actual = logits(&*network, &prompts.each_ref().map(Vec::as_slice), stride);
                assert_close(&actual.concat(), &expected.concat(), 1e-4);
            }
        }
    }
}

#[test]
fn an_adapter_gives_the_logits_of_its_merged_weights() {
    let tiny = TinyModel::new("qwen2");
    let prompt = random_tokens(1, 11);
    let mut stored = tiny.stored();
    stored.adapter = Some(tiny.adapter());
    let merged = logits(
        &*tiny.networks(&stored.merged_weights().unwrap(), Precision::F32)[0],
        &[&prompt],
        100,
    );
    for mut network in tiny.f32_networks() {
        assert!((logits(&*network, &[&prompt], 100)[0][5] - merged[0][5]).abs() > 1e-3);
        network.set_adapter(&tiny.adapter()).unwrap();
        assert_close(&logits(&*network, &[&prompt], 100)[0], &merged[0], 1e-4);
    }
}

#[test]
fn changing_a_last_token_moves_nothing_earlier_and_no_other_row() {
    let network = TinyModel::new("llama").cpu_model().network;
    let scored = |last: u32| {
        let rows = [
            completion_sequence(&[7], &[random_tokens(1, 20), vec![last, 9]].concat()),
            completion_sequence(&[7], &random_tokens(2, 30)),
        ];
        let scores = score(&*network, &rows.each_ref(), 1.0, WantedScores::LogProbs).unwrap();
        [0, 1].map(|row| scores[row].log_probs.clone())
    };
    let [first, other] = scored(10);
    let [changed, other_after] = scored(11);
    assert_eq!(first[..20], changed[..20]);
    assert_eq!(other, other_after);
    assert_ne!(first[21], changed[21]);
}
