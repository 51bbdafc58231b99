//! A tiny `config.json` for each family.

use serde_json::{Value, json};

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
    let qwen3_5 = json!({
        "num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 7,
        "linear_value_head_dim": 18,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1000.0, "partial_rotary_factor": 0.5},
    });
    // Three layers share keys and values, and two of them those of the same layer.
    let layer_types =
        ["sliding", "full", "sliding", "full", "full"].map(|kind| format!("{kind}_attention"));
    let gemma4 = json!({
        "num_hidden_layers": 5, "layer_types": layer_types, "num_kv_shared_layers": 3, "use_double_wide_mlp": true,
        "intermediate_size": 35, "head_dim": 6, "global_head_dim": 16, "sliding_window": 5,
        "hidden_size_per_layer_input": 9, "vocab_size_per_layer_input": 107, "final_logit_softcapping": 3.0,
        "tie_word_embeddings": true,
    });
    let large_gemma4 = merged(
        &gemma4,
        json!({
            "num_hidden_layers": 2, "layer_types": layer_types[..2], "num_kv_shared_layers": 0,
            "hidden_size_per_layer_input": 0, "attention_k_eq_v": true, "num_global_key_value_heads": 1,
        }),
    );
    let own_fields = [
        ("qwen3_5_text", "qwen3_5_text", qwen3_5.clone()),
        ("gemma4_text", "gemma4_text", gemma4.clone()),
        ("gemma4_text-large", "gemma4_text", large_gemma4),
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
    let whole_gemma3 = json!({
        "model_type": "gemma3", "text_config": text_config("gemma3_text", gemma3), "mm_tokens_per_image": 1,
        "vision_config": {
            "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
            "image_size": 4, "patch_size": 2, "vision_use_head": false,
        },
    });
    let whole_qwen3_5 = json!({
        "model_type": "qwen3_5", "text_config": text_config("qwen3_5_text", qwen3_5),
        "vision_config": {
            "depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 60,
            "num_position_embeddings": 4, "patch_size": 2,
        },
    });
    let whole_gemma4 = json!({
        "model_type": "gemma4", "text_config": text_config("gemma4_text", gemma4),
        "vision_config": {
            "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1,
            "num_key_value_heads": 1, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4,
        },
    });
    let multimodal =
        [("gemma3", whole_gemma3), ("qwen3_5", whole_qwen3_5), ("gemma4", whole_gemma4)];
    let configs = own_fields.map(|(name, model_type, own)| (name, text_config(model_type, own)));
    configs.into_iter().chain(multimodal).collect()
}

fn merged(base: &Value, extra: Value) -> Value {
    let fields = [base, &extra].into_iter().flat_map(|fields| fields.as_object().unwrap().clone());
    Value::Object(fields.collect())
}
