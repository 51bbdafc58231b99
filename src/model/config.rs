//! A model's `config.json`, reduced to what the decoder needs.

use std::f32::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use candle_transformers::models::llama::{Llama3RopeConfig, LlamaEosToks};
use serde::Deserialize;
use serde_json::Value;

#[derive(Clone, Debug)]
pub struct ModelConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub attention: AttentionConfig,
    pub rms_norm_eps: f32,
    pub tie_word_embeddings: bool,
    pub max_position_embeddings: usize,
    qkv_bias: bool,
    output_bias: bool,
    mlp_bias: bool,
    has_head_norms: bool,
}

/// The shape of attention, the same in every layer.
#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// Radians per position, for each pair of a head's first and second half.
    pub inv_freq: Vec<f32>,
}

impl AttentionConfig {
    /// How many query heads share one key head.
    pub fn num_kv_groups(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    pub fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

/// One of a layer's seven linear maps.
#[derive(Clone, Debug)]
pub struct Projection {
    /// Its path in a checkpoint, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    pub out_features: usize,
    pub in_features: usize,
    pub has_bias: bool,
}

#[derive(Deserialize)]
struct Written {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    max_position_embeddings: usize,
    rope_theta: Option<f32>,
    rope_scaling: Option<Value>,
    rope_parameters: Option<Value>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    use_sliding_window: Option<bool>,
}

impl ModelConfig {
    pub fn parse(json: &Value) -> Result<Self> {
        let family = json["model_type"].as_str().context("it has no `model_type`")?;
        ensure!(
            family != super::classifier::FAMILY,
            "a DistilBERT classifier can only be the `sentiment` of a gate; use a language model here"
        );
        ensure!(
            matches!(family, "llama" | "qwen2" | "qwen3"),
            "the architecture `{family}` is not supported; use a `llama`, `qwen2` or `qwen3` model"
        );
        ensure!(
            json["quantization_config"].is_null(),
            "quantised models are not supported; use the model's bf16 or f32 weights"
        );
        let written = Written::deserialize(json)?;
        let activation = written.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported");
        ensure!(written.use_sliding_window != Some(true), "`use_sliding_window` is not supported");

        let queries = written.num_attention_heads;
        let keys = written.num_key_value_heads.unwrap_or(queries);
        ensure!(
            queries > 0 && queries.is_multiple_of(keys),
            "{queries} attention heads cannot share {keys} key heads"
        );
        let width = written.head_dim.unwrap_or(if family == "qwen3" {
            128
        } else {
            written.hidden_size / queries
        });
        ensure!(width > 0 && width.is_multiple_of(2), "a head of width {width} cannot be rotated");
        let attention_bias = written.attention_bias == Some(true);
        Ok(Self {
            vocab_size: written.vocab_size,
            hidden_size: written.hidden_size,
            intermediate_size: written.intermediate_size,
            num_layers: written.num_hidden_layers,
            attention: AttentionConfig {
                num_heads: queries,
                num_kv_heads: keys,
                head_dim: width,
                inv_freq: frequencies(&written, width)?,
            },
            rms_norm_eps: written.rms_norm_eps.unwrap_or(1e-6),
            tie_word_embeddings: written.tie_word_embeddings == Some(true),
            max_position_embeddings: written.max_position_embeddings,
            qkv_bias: family == "qwen2" || attention_bias,
            has_head_norms: family == "qwen3",
            output_bias: family != "qwen2" && attention_bias,
            mlp_bias: written.mlp_bias == Some(true),
        })
    }

    /// A layer's query, key, value, output, gate, up and down projections.
    pub fn projections(&self, layer: usize) -> [Projection; 7] {
        let queries = self.attention.num_heads * self.attention.head_dim;
        let keys = self.attention.num_kv_heads * self.attention.head_dim;
        [
            ("self_attn.q_proj", queries, self.hidden_size, self.qkv_bias),
            ("self_attn.k_proj", keys, self.hidden_size, self.qkv_bias),
            ("self_attn.v_proj", keys, self.hidden_size, self.qkv_bias),
            ("self_attn.o_proj", self.hidden_size, queries, self.output_bias),
            ("mlp.gate_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            ("mlp.up_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            ("mlp.down_proj", self.hidden_size, self.intermediate_size, self.mlp_bias),
        ]
        .map(|(name, outputs, inputs, biased)| Projection {
            name: format!("model.layers.{layer}.{name}"),
            out_features: outputs,
            in_features: inputs,
            has_bias: biased,
        })
    }

    pub fn all_projections(&self) -> impl Iterator<Item = Projection> {
        (0..self.num_layers).flat_map(|layer| self.projections(layer))
    }

    /// The gains of a layer's two norms: before attention, and before the MLP.
    pub fn norms(layer: usize) -> [String; 2] {
        ["input_layernorm", "post_attention_layernorm"]
            .map(|name| format!("model.layers.{layer}.{name}.weight"))
    }

    /// The gains of the norms of a layer's queries and keys, if it has them.
    pub fn head_norms(&self, layer: usize) -> Option<[String; 2]> {
        self.has_head_norms.then(|| {
            ["q_norm", "k_norm"].map(|name| format!("model.layers.{layer}.self_attn.{name}.weight"))
        })
    }

    /// The name and shape of every tensor that a checkpoint must hold.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let table = vec![self.vocab_size, self.hidden_size];
        let mut tensors = vec![
            (EMBEDDING.to_owned(), table.clone()),
            (FINAL_NORM.to_owned(), vec![self.hidden_size]),
        ];
        if !self.tie_word_embeddings {
            tensors.push((HEAD.to_owned(), table));
        }
        let gains = (0..self.num_layers).flat_map(Self::norms);
        tensors.extend(gains.map(|name| (name, vec![self.hidden_size])));
        let head_gains = (0..self.num_layers).filter_map(|layer| self.head_norms(layer)).flatten();
        tensors.extend(head_gains.map(|name| (name, vec![self.attention.head_dim])));
        for Projection { name, out_features: outputs, in_features: inputs, has_bias: biased } in
            self.all_projections()
        {
            tensors.push((format!("{name}.weight"), vec![outputs, inputs]));
            if biased {
                tensors.push((format!("{name}.bias"), vec![outputs]));
            }
        }
        tensors
    }
}

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const FINAL_NORM: &str = "model.norm.weight";
pub const HEAD: &str = "lm_head.weight";

/// The ids under `eos_token_id`, which holds one or a list.
pub fn end_tokens(json: &Value) -> Result<Vec<u32>> {
    let written = Option::<LlamaEosToks>::deserialize(&json["eos_token_id"]);
    Ok(match written.context("`eos_token_id` is neither an id nor a list of ids")? {
        None => vec![],
        Some(LlamaEosToks::Single(id)) => vec![id],
        Some(LlamaEosToks::Multiple(ids)) => ids,
    })
}

fn frequencies(written: &Written, width: usize) -> Result<Vec<f32>> {
    // transformers 5 moved both `rope_theta` and `rope_scaling` into `rope_parameters`.
    let rope = written.rope_parameters.as_ref().or(written.rope_scaling.as_ref());
    let rope = rope.unwrap_or(&Value::Null);
    let theta = rope["rope_theta"].as_f64().map(|theta| theta as f32);
    let theta = theta.or(written.rope_theta).unwrap_or(10_000.0);
    let plain = (0..width / 2).map(|pair| theta.powf((2 * pair) as f32 / width as f32).recip());
    match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => Ok(plain.collect()),
        "llama3" => {
            let scaling = Llama3RopeConfig::deserialize(rope)?;
            Ok(plain.map(|frequency| stretch(frequency, &scaling)).collect())
        }
        other => bail!("rotary scaling of type `{other}` is not supported"),
    }
}

/// Llama 3 slows the pairs that turn few times over its original context, and blends in between.
fn stretch(frequency: f32, scaling: &Llama3RopeConfig) -> f32 {
    let turns = scaling.original_max_position_embeddings as f32 * frequency / TAU;
    let band = scaling.high_freq_factor - scaling.low_freq_factor;
    let kept = ((turns - scaling.low_freq_factor) / band).clamp(0.0, 1.0);
    frequency * (kept + (1.0 - kept) / scaling.factor)
}
