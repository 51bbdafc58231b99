//! Tiny models with random weights, in Hugging Face's files. The unit tests use them too.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{Device, Tensor};
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

const SPECIAL: [&str; 4] = ["<eos>", "<unk>", "<turn>", "<end>"];
const TEMPLATE: &str = "{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}<end>{% endfor %}\
                        {% if add_generation_prompt %}<turn>assistant:{% endif %}";

/// No size is a multiple of a kernel's width, and the last embedding rows have no token.
pub fn config(family: &str) -> Value {
    let mut config = json!({
        "model_type": family, "vocab_size": 107, "hidden_size": 60, "intermediate_size": 75,
        "num_hidden_layers": 2, "num_attention_heads": 6, "num_key_value_heads": 2,
        "rms_norm_eps": 1e-5, "rope_theta": 1000.0, "max_position_embeddings": 512,
        "hidden_act": "silu", "tie_word_embeddings": family != "llama", "eos_token_id": 0,
        "sliding_window": 512, "max_window_layers": 2, "use_sliding_window": false,
    });
    let own = match family {
        "qwen3" => json!({"head_dim": 14, "attention_bias": false}),
        // With so short a first context, some pairs are slowed, some blended and some left alone.
        "llama3.2" => json!({"model_type": "llama", "head_dim": 16, "rope_scaling": {
            "rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64,
        }}),
        "qwen3_5_text" => json!({
            "head_dim": 16, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 1,
            "linear_num_value_heads": 2, "linear_key_head_dim": 7, "linear_value_head_dim": 9,
        }),
        "gemma4_text" => json!({
            "head_dim": 10, "global_head_dim": 10, "layer_types": ["full_attention", "full_attention"],
            "num_kv_shared_layers": 1, "hidden_size_per_layer_input": 5, "vocab_size_per_layer_input": 107,
        }),
        _ => json!({}),
    };
    config.as_object_mut().unwrap().extend(own.as_object().unwrap().clone());
    config
}

pub fn weights(config: &Value) -> HashMap<String, Tensor> {
    let size = |name: &str| config[name].as_u64().unwrap() as usize;
    let (hidden, inner) = (size("hidden_size"), size("intermediate_size"));
    let width = config["head_dim"]
        .as_u64()
        .map_or(hidden / size("num_attention_heads"), |width| width as usize);
    let [queries, keys] =
        ["num_attention_heads", "num_key_value_heads"].map(|heads| width * size(heads));
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(0);
    let mut tensors = HashMap::new();
    let mut add = |name: String, shape: &[usize], centre: f32, spread: f32| {
        let values =
            (0..shape.iter().product()).map(|_| centre + rng.random_range(-spread..spread));
        tensors
            .insert(name, Tensor::from_iter(values, &Device::Cpu).unwrap().reshape(shape).unwrap());
    };
    add("model.embed_tokens.weight".into(), &[size("vocab_size"), hidden], 0.0, 0.3);
    add("model.norm.weight".into(), &[hidden], 1.0, 0.2);
    if config["tie_word_embeddings"] == false {
        add("lm_head.weight".into(), &[size("vocab_size"), hidden], 0.0, 0.3);
    }
    for layer in 0..size("num_hidden_layers") {
        let name = |part: &str| format!("model.layers.{layer}.{part}");
        add(name("input_layernorm.weight"), &[hidden], 1.0, 0.2);
        add(name("post_attention_layernorm.weight"), &[hidden], 1.0, 0.2);
        for norm in ["q", "k"].into_iter().filter(|_| config["model_type"] == "qwen3") {
            add(name(&format!("self_attn.{norm}_norm.weight")), &[width], 1.0, 0.5);
        }
        for (part, outputs, inputs) in [
            ("self_attn.q_proj", queries, hidden),
            ("self_attn.k_proj", keys, hidden),
            ("self_attn.v_proj", keys, hidden),
            ("self_attn.o_proj", hidden, queries),
            ("mlp.gate_proj", inner, hidden),
            ("mlp.up_proj", inner, hidden),
            ("mlp.down_proj", hidden, inner),
        ] {
            add(
                name(&format!("{part}.weight")),
                &[outputs, inputs],
                0.0,
                1.5 / (inputs as f32).sqrt(),
            );
            if config["model_type"] == "qwen2"
                && ["q_proj", "k_proj", "v_proj"].iter().any(|end| part.ends_with(end))
            {
                add(name(&format!("{part}.bias")), &[outputs], 0.0, 0.5);
            }
        }
    }
    for (name, shape) in other_shapes(config["model_type"].as_str().unwrap()) {
        let centre = if shape.len() == 1 { 1.0 } else { 0.0 };
        add(format!("model.{name}"), shape, centre, 0.2);
    }
    tensors
}

/// Returns the tensors that a family has besides those of Llama, or in their place.
fn other_shapes(family: &str) -> Vec<(String, &'static [usize])> {
    type Shapes = &'static [(&'static str, &'static [usize])];
    let (shared, in_layers): (Shapes, Shapes) = match family {
        "qwen3_5_text" => (
            &[],
            &[
                ("self_attn.q_proj.weight", &[192, 60]),
                ("self_attn.q_norm.weight", &[16]),
                ("self_attn.k_norm.weight", &[16]),
                ("linear_attn.in_proj_qkv.weight", &[32, 60]),
                ("linear_attn.in_proj_z.weight", &[18, 60]),
                ("linear_attn.in_proj_a.weight", &[2, 60]),
                ("linear_attn.in_proj_b.weight", &[2, 60]),
                ("linear_attn.conv1d.weight", &[32, 1, 4]),
                ("linear_attn.A_log", &[2]),
                ("linear_attn.dt_bias", &[2]),
                ("linear_attn.norm.weight", &[9]),
                ("linear_attn.out_proj.weight", &[60, 18]),
            ],
        ),
        "gemma4_text" => (
            &[
                ("embed_tokens_per_layer.weight", &[107, 10]),
                ("per_layer_model_projection.weight", &[10, 60]),
                ("per_layer_projection_norm.weight", &[5]),
            ],
            &[
                ("self_attn.q_norm.weight", &[10]),
                ("self_attn.k_norm.weight", &[10]),
                ("pre_feedforward_layernorm.weight", &[60]),
                ("post_feedforward_layernorm.weight", &[60]),
                ("per_layer_input_gate.weight", &[5, 60]),
                ("per_layer_projection.weight", &[60, 5]),
                ("post_per_layer_input_norm.weight", &[60]),
                ("layer_scalar", &[1]),
            ],
        ),
        _ => (&[], &[]),
    };
    let in_layer = |layer| {
        in_layers.iter().map(move |&(name, shape)| (format!("layers.{layer}.{name}"), shape))
    };
    shared
        .iter()
        .map(|&(name, shape)| (name.to_owned(), shape))
        .chain((0..2).flat_map(in_layer))
        .collect()
}

/// One token for each ASCII character, and one for ` h`, which can span a prompt's end.
fn tokenizer() -> Value {
    let characters = (' '..='~').chain(['\n']).map(String::from);
    let tokens = SPECIAL.map(String::from).into_iter().chain(characters).chain([" h".to_owned()]);
    let vocab: serde_json::Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let added = SPECIAL.map(|token| {
        json!({"id": vocab[token], "content": token, "special": true,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    });
    json!({
        "version": "1.0", "added_tokens": added, "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": vocab, "merges": [[" ", "h"]], "unk_token": "<unk>"},
    })
}

pub fn write(folder: &Path, config: &Value) {
    std::fs::create_dir_all(folder).unwrap();
    let settings = json!({"eos_token": "<eos>", "pad_token": "<eos>", "chat_template": TEMPLATE});
    for (name, content) in
        [("config", config), ("tokenizer", &tokenizer()), ("tokenizer_config", &settings)]
    {
        std::fs::write(folder.join(format!("{name}.json")), content.to_string()).unwrap();
    }
    candle_core::safetensors::save(&weights(config), folder.join("model.safetensors")).unwrap();
}
