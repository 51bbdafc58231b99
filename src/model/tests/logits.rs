use candle_core::{DType, Device};
use candle_nn::VarBuilder;
use candle_transformers::models::{llama, qwen2, qwen3};

use super::*;
use crate::model::batch::{Batch, KvSlots};
use crate::model::score::{ScoreOutput, score};

/// candle-transformers' logits after the last of `tokens`.
fn reference(family: &str, tokens: &[u32]) -> Vec<f32> {
    let config = tiny::config(family);
    let weights = VarBuilder::from_tensors(tiny::weights(&config), DType::F32, &Device::Cpu);
    let input = Tensor::new(tokens, &Device::Cpu).unwrap().unsqueeze(0).unwrap();
    if family == "qwen3" {
        let mut model =
            qwen3::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)
                .unwrap();
        return values(&model.forward(&input, 0).unwrap());
    }
    if family == "qwen2" {
        let mut model =
            qwen2::ModelForCausalLM::new(&serde_json::from_value(config).unwrap(), weights)
                .unwrap();
        return values(&model.forward(&input, 0).unwrap());
    }
    let config = serde_json::from_value::<llama::LlamaConfig>(config).unwrap().into_config(false);
    let mut cache = llama::Cache::new(false, DType::F32, &config, &Device::Cpu).unwrap();
    values(&llama::Llama::load(weights, &config).unwrap().forward(&input, 0, &mut cache).unwrap())
}

/// The logits after each prompt, with all of them read together, `stride` tokens at a step.
fn logits(network: &dyn Network, prompts: &[&[u32]], stride: usize) -> Vec<Vec<f32>> {
    let (mut session, mut slots) = (network.decode_session(), KvSlots::default());
    let own: Vec<usize> = prompts.iter().map(|_| slots.open(None)).collect();
    let mut last = vec![vec![]; prompts.len()];
    for step in 0.. {
        let mut batch = Batch::default();
        let parts = (0..prompts.len())
            .filter_map(|index| Some((index, prompts[index].chunks(stride).nth(step)?)));
        let (read, rows): (Vec<_>, Vec<_>) = parts
            .map(|(index, part)| (index, batch.push(&mut slots, own[index], part).end - 1))
            .unzip();
        if rows.is_empty() {
            break;
        }
        let logits = session.logits(&batch, &rows).unwrap().to_vec2().unwrap();
        read.into_iter().zip(logits).for_each(|(index, row)| last[index] = row);
    }
    last
}

#[test]
fn prompts_in_one_batch_get_candle_transformers_logits_with_and_without_the_cache() {
    let prompts = [tokens(1, 2), tokens(2, 9), tokens(3, 70)];
    for family in ["llama", "qwen2", "qwen3"] {
        let expected = prompts.each_ref().map(|prompt| reference(family, prompt));
        for network in Tiny::new(family).exact_networks() {
            for stride in [100, 7, 1] {
                let found = logits(&*network, &prompts.each_ref().map(Vec::as_slice), stride);
                assert_close(&found.concat(), &expected.concat(), 1e-4);
            }
        }
    }
}

#[test]
fn an_adapter_gives_the_logits_of_its_merged_weights() {
    let (model, prompt) = (Tiny::new("qwen2"), tokens(1, 11));
    let mut stored = model.stored();
    stored.adapter = Some(model.adapter());
    let merged = logits(
        &*model.networks(&stored.merged_weights().unwrap(), Precision::F32)[0],
        &[&prompt],
        100,
    );
    for mut network in model.exact_networks() {
        assert!((logits(&*network, &[&prompt], 100)[0][5] - merged[0][5]).abs() > 1e-3);
        network.set_adapter(&model.adapter()).unwrap();
        assert_close(&logits(&*network, &[&prompt], 100)[0], &merged[0], 1e-4);
    }
}

#[test]
fn changing_a_last_token_moves_nothing_earlier_and_no_other_row() {
    let network = Tiny::new("llama").on_the_cpu().network;
    let scored = |last: u32| {
        let rows = [
            sequence(&[7], &[tokens(1, 20), vec![last, 9]].concat()),
            sequence(&[7], &tokens(2, 30)),
        ];
        let scores = score(&*network, &rows.each_ref(), 1.0, ScoreOutput::LogProbs).unwrap();
        [0, 1].map(|row| scores[row].log_probs.clone())
    };
    let ([first, other], [changed, other_after]) = (scored(10), scored(11));
    assert_eq!((&first[..20], other), (&changed[..20], other_after));
    assert_ne!(first[21], changed[21]);
}
