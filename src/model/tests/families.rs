//! Tests each family's backward pass and KV cache on every back end, without Python.

use serde_json::{Value, json};

use super::generation::generate;
use super::gradients::{
    ALL_WEIGHTS, ONE_BATCH, assert_matches_finite_differences, forward_backward,
};
use super::*;
use crate::model::families;
use crate::model::score::{WantedScores, score};

/// Returns a tiny config for each family and each kind of RoPE, in the layout of transformers 4,
/// which most checkpoints have. Windows and original contexts are shorter than the tests' texts.
pub fn family_configs() -> Vec<(&'static str, Value)> {
    let yarn = json!({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128});
    let gemma = json!({
        "head_dim": 12, "query_pre_attn_scalar": 7, "sliding_window": 5, "hidden_activation": "gelu_pytorch_tanh",
        "tie_word_embeddings": true,
    });
    let gemma3 = merged(
        &gemma,
        json!({
            "sliding_window_pattern": 2, "rope_local_base_freq": 50.0,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        }),
    );
    let own_fields = [
        (
            "llama",
            "llama",
            json!({"head_dim": 16, "attention_bias": true, "mlp_bias": true, "rope_scaling": {
                "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                "original_max_position_embeddings": 64,
            }}),
        ),
        ("mistral", "mistral", json!({"sliding_window": 5})),
        (
            "qwen2",
            "qwen2",
            json!({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1}),
        ),
        (
            "qwen3",
            "qwen3",
            json!({"head_dim": 14, "rope_scaling": yarn, "tie_word_embeddings": true}),
        ),
        (
            "gemma2",
            "gemma2",
            merged(&gemma, json!({"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0})),
        ),
        ("gemma3_text", "gemma3_text", gemma3.clone()),
        ("phi3", "phi3", json!({"sliding_window": 5})),
        (
            "phi3-longrope",
            "phi3",
            json!({
                "hidden_size": 48, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 24,
                "rope_scaling": {"type": "longrope", "short_factor": [1.0, 1.1, 1.3], "long_factor": [1.5, 4.0, 9.0]},
            }),
        ),
        ("olmo2", "olmo2", json!({})),
        (
            "olmo3",
            "olmo3",
            json!({
                // transformers 5 gives the sliding layers this base, whatever an older config says.
                "rope_theta": 500_000.0,
                "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"], "rope_scaling": yarn,
            }),
        ),
        ("smollm3", "smollm3", json!({"no_rope_layer_interval": 2, "tie_word_embeddings": true})),
        (
            "granite",
            "granite",
            json!({
                "embedding_multiplier": 3.0, "attention_multiplier": 0.2, "residual_multiplier": 0.6, "logits_scaling": 2.0,
            }),
        ),
    ];
    let text_config = |model_type: &str, own: Value| {
        let shared = json!({
            "model_type": model_type, "vocab_size": 107, "hidden_size": 60, "intermediate_size": 75,
            "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2, "rms_norm_eps": 1e-5,
            "rope_theta": 1000.0, "max_position_embeddings": 512, "tie_word_embeddings": false,
            "eos_token_id": 0, "bos_token_id": 0, "pad_token_id": 1,
        });
        merged(&shared, own)
    };
    let multimodal = json!({
        "model_type": "gemma3", "text_config": text_config("gemma3_text", gemma3), "mm_tokens_per_image": 1,
        "vision_config": {
            "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
            "image_size": 4, "patch_size": 2, "vision_use_head": false,
        },
    });
    let configs = own_fields.map(|(name, model_type, own)| (name, text_config(model_type, own)));
    configs.into_iter().chain([("gemma3", multimodal)]).collect()
}

fn merged(base: &Value, extra: Value) -> Value {
    let fields = [base, &extra].into_iter().flat_map(|fields| fields.as_object().unwrap().clone());
    Value::Object(fields.collect())
}

impl TinyModel {
    /// Returns a model with random weights for whatever `config` calls for.
    fn with_config(config: &Value) -> Self {
        let tiny = Self::new("llama");
        let described = families::describe(config).unwrap();
        let random_weight = |(name, shape): (String, Vec<usize>)| {
            let offset =
                if name.contains("norm") { 1.0 - described.norm_weight_offset } else { 0.0 };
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
    for (_, config) in family_configs() {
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
    for (_, config) in family_configs() {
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
        assert_matches_finite_differences(&weights, &expected, |weights| {
            let source = |name: &str| Ok(weights[name].clone());
            let network = Device::Cpu.load(&stored.config, Precision::F32, &source).unwrap();
            forward_backward(&*network, ALL_WEIGHTS, ONE_BATCH).loss
        });
    }
}
