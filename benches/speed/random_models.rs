//! Writes models that have the shapes of published ones, and random weights in bf16.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::common::tiny;

/// A matrix repeats itself after this many rows, which makes it quick to fill.
const DISTINCT_ROWS: usize = 8191;

/// A model's tensors. Those of one shape are the same, so that only one is ever in memory.
struct RandomModel {
    config: Value,
    hidden: usize,
    tensors: HashMap<String, Tensor>,
    by_shape: HashMap<Vec<usize>, Tensor>,
}

impl RandomModel {
    fn new(config: Value) -> Self {
        let size = |name: &str| config[name].as_u64().unwrap() as usize;
        let (vocab, hidden) = (size("vocab_size"), size("hidden_size"));
        let is_tied = config["tie_word_embeddings"] == true;
        let mut model = Self { config, hidden, tensors: HashMap::new(), by_shape: HashMap::new() };
        model.add("model.embed_tokens.weight".to_owned(), &[vocab, hidden]);
        model.add("model.norm.weight".to_owned(), &[hidden]);
        if !is_tied {
            model.add("lm_head.weight".to_owned(), &[vocab, hidden]);
        }
        model
    }

    fn add(&mut self, name: String, shape: &[usize]) {
        let tensor = self.by_shape.entry(shape.to_vec()).or_insert_with(|| {
            let columns: usize = shape[1..].iter().product();
            let spread = (columns as f32).sqrt().recip();
            let range = if shape.len() == 1 { 0.5..1.0 } else { -spread..spread };
            let mut rng = ChaCha8Rng::seed_from_u64(0);
            let values =
                (0..shape[0].min(DISTINCT_ROWS) * columns).map(|_| rng.random_range(range.clone()));
            let distinct =
                Tensor::from_iter(values, &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap();
            let rows = Tensor::from_iter(
                (0..shape[0]).map(|row| (row % DISTINCT_ROWS) as u32),
                &Device::Cpu,
            );
            let distinct = distinct.reshape(((), columns)).unwrap();
            distinct.index_select(&rows.unwrap(), 0).unwrap().reshape(shape).unwrap()
        });
        self.tensors.insert(name, tensor.clone());
    }

    fn add_to_layer(&mut self, layer: usize, tensors: &[(&str, &[usize])]) {
        for (name, shape) in tensors {
            self.add(format!("model.layers.{layer}.{name}"), shape);
        }
    }

    /// Adds the MLP, and the two norms that every family has.
    fn add_mlp(&mut self, layer: usize, width: usize) {
        let hidden = self.hidden;
        self.add_to_layer(
            layer,
            &[
                ("input_layernorm.weight", &[hidden]),
                ("post_attention_layernorm.weight", &[hidden]),
                ("mlp.gate_proj.weight", &[width, hidden]),
                ("mlp.up_proj.weight", &[width, hidden]),
                ("mlp.down_proj.weight", &[hidden, width]),
            ],
        );
    }

    /// The widths are those of `q_proj`'s output, of the keys, and of `o_proj`'s input.
    fn add_attention(&mut self, layer: usize, [q, kv, attended]: [usize; 3], norm: Option<usize>) {
        let hidden = self.hidden;
        self.add_to_layer(
            layer,
            &[
                ("self_attn.q_proj.weight", &[q, hidden]),
                ("self_attn.k_proj.weight", &[kv, hidden]),
                ("self_attn.v_proj.weight", &[kv, hidden]),
                ("self_attn.o_proj.weight", &[hidden, attended]),
            ],
        );
        if let Some(width) = norm {
            self.add_to_layer(
                layer,
                &[("self_attn.q_norm.weight", &[width]), ("self_attn.k_norm.weight", &[width])],
            );
        }
    }

    /// The tokenizer has a token for each character, and made-up ones for the rest of the vocabulary,
    /// so that both sides sample from all of it.
    fn write(mut self, folder: &Path) {
        tiny::write(folder, &tiny::config("llama"));
        let path = folder.join("tokenizer.json");
        let mut tokenizer: Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        let vocab = tokenizer["model"]["vocab"].as_object_mut().unwrap();
        let spare = vocab.len() as u64..self.config["vocab_size"].as_u64().unwrap();
        vocab.extend(spare.map(|id| (format!("<{id}>"), id.into())));
        std::fs::write(path, tokenizer.to_string()).unwrap();
        self.config["max_position_embeddings"] = 2048.into();
        self.config["eos_token_id"] = 0.into();
        std::fs::write(folder.join("config.json"), self.config.to_string()).unwrap();
        candle_core::safetensors::save(&self.tensors, folder.join("model.safetensors")).unwrap();
    }
}

pub fn write_qwen2_half_b(folder: &Path) {
    let mut model = RandomModel::new(json!({
        "model_type": "qwen2", "vocab_size": 151_936, "hidden_size": 896, "intermediate_size": 4864,
        "num_hidden_layers": 24, "num_attention_heads": 14, "num_key_value_heads": 2, "tie_word_embeddings": true,
    }));
    for layer in 0..24 {
        model.add_attention(layer, [896, 128, 896], None);
        model.add_to_layer(
            layer,
            &[
                ("self_attn.q_proj.bias", &[896]),
                ("self_attn.k_proj.bias", &[128]),
                ("self_attn.v_proj.bias", &[128]),
            ],
        );
        model.add_mlp(layer, 4864);
    }
    model.write(folder);
}

pub fn write_qwen3_8b(folder: &Path) {
    let mut model = RandomModel::new(json!({
        "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12288,
        "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8,
    }));
    for layer in 0..36 {
        model.add_attention(layer, [4096, 1024, 4096], Some(128));
        model.add_mlp(layer, 12288);
    }
    model.write(folder);
}

/// This is Qwen3.5-0.8B's text model.
pub fn write_qwen3_5(folder: &Path) {
    let mut model = RandomModel::new(json!({
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024, "intermediate_size": 3584,
        "num_hidden_layers": 24, "num_attention_heads": 8, "num_key_value_heads": 2,
        "linear_num_value_heads": 16, "tie_word_embeddings": true,
    }));
    for layer in 0..24 {
        model.add_mlp(layer, 3584);
        if layer % 4 == 3 {
            model.add_attention(layer, [4096, 512, 2048], Some(256));
            continue;
        }
        model.add_to_layer(
            layer,
            &[
                ("linear_attn.in_proj_qkv.weight", &[6144, 1024]),
                ("linear_attn.in_proj_z.weight", &[2048, 1024]),
                ("linear_attn.in_proj_a.weight", &[16, 1024]),
                ("linear_attn.in_proj_b.weight", &[16, 1024]),
                ("linear_attn.conv1d.weight", &[6144, 1, 4]),
                ("linear_attn.A_log", &[16]),
                ("linear_attn.dt_bias", &[16]),
                ("linear_attn.norm.weight", &[128]),
                ("linear_attn.out_proj.weight", &[1024, 2048]),
            ],
        );
    }
    model.write(folder);
}

/// This is Gemma 4 E2B's text model.
pub fn write_gemma4(folder: &Path) {
    let is_full = |layer: usize| layer % 5 == 4;
    let layer_types =
        (0..35).map(|layer| if is_full(layer) { "full_attention" } else { "sliding_attention" });
    let mut model = RandomModel::new(json!({
        "model_type": "gemma4_text", "vocab_size": 262_144, "hidden_size": 1536, "intermediate_size": 6144,
        "num_hidden_layers": 35, "num_attention_heads": 8, "num_key_value_heads": 1,
        "layer_types": Vec::from_iter(layer_types), "num_kv_shared_layers": 20, "use_double_wide_mlp": true,
        "final_logit_softcapping": 30.0, "tie_word_embeddings": true,
    }));
    model.add("model.embed_tokens_per_layer.weight".to_owned(), &[262_144, 35 * 256]);
    model.add("model.per_layer_model_projection.weight".to_owned(), &[35 * 256, 1536]);
    model.add("model.per_layer_projection_norm.weight".to_owned(), &[256]);
    for layer in 0..35 {
        let head_dim = if is_full(layer) { 512 } else { 256 };
        model.add_attention(layer, [8 * head_dim, head_dim, 8 * head_dim], Some(head_dim));
        model.add_mlp(layer, if layer < 15 { 6144 } else { 12288 });
        model.add_to_layer(
            layer,
            &[
                ("pre_feedforward_layernorm.weight", &[1536]),
                ("post_feedforward_layernorm.weight", &[1536]),
                ("per_layer_input_gate.weight", &[256, 1536]),
                ("per_layer_projection.weight", &[1536, 256]),
                ("post_per_layer_input_norm.weight", &[1536]),
                ("layer_scalar", &[1]),
            ],
        );
    }
    model.write(folder);
}
