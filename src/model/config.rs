//! Reads a model's `config.json`, and derives from it the names and shapes of the model's weights.

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::families::ModelFamily;
use super::rope;

pub const EMBEDDING: &str = "model.embed_tokens.weight";
pub const FINAL_NORM: &str = "model.norm.weight";
pub const LM_HEAD: &str = "lm_head.weight";

/// The architecture of a supported model, with every default and every rule of its family applied.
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
    has_qk_norms: bool,
}

/// The shape of attention, which is the same in every layer.
/// `num_heads` is a multiple of `num_kv_heads`, and `head_dim` is even.
#[derive(Clone, Debug)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// RoPE rotates elements `i` and `i + head_dim / 2` of a head by `inv_freq[i]` radians per
    /// position.
    pub inv_freq: Vec<f32>,
}

impl AttentionConfig {
    /// Returns how many query heads share one key/value head.
    pub fn num_kv_groups(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    /// Returns `1 / √head_dim`, by which attention scores are multiplied before the softmax.
    pub fn scale(&self) -> f32 {
        (self.head_dim as f32).sqrt().recip()
    }
}

/// The name and shape of one of a layer's seven linear projections.
#[derive(Clone, Debug)]
pub struct ProjectionSpec {
    /// The projection's path in a checkpoint, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    pub out_features: usize,
    pub in_features: usize,
    pub has_bias: bool,
}

/// The fields of `config.json` as Hugging Face writes them, before any default or check.
#[derive(Deserialize)]
struct HuggingFaceConfig {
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

impl HuggingFaceConfig {
    fn attention_config(&self, family: &ModelFamily) -> Result<AttentionConfig> {
        let num_heads = self.num_attention_heads;
        let num_kv_heads = self.num_key_value_heads.unwrap_or(num_heads);
        ensure!(
            num_heads > 0 && num_heads.is_multiple_of(num_kv_heads),
            "{num_heads} attention heads cannot share {num_kv_heads} key heads"
        );
        let head_dim =
            self.head_dim.or(family.default_head_dim).unwrap_or(self.hidden_size / num_heads);
        ensure!(
            head_dim > 0 && head_dim.is_multiple_of(2),
            "a head of width {head_dim} cannot be rotated"
        );
        // transformers 5 moved both `rope_theta` and `rope_scaling` into `rope_parameters`.
        let rope_parameters = self.rope_parameters.as_ref().or(self.rope_scaling.as_ref());
        let inv_freq =
            rope::inv_freq(rope_parameters.unwrap_or(&Value::Null), self.rope_theta, head_dim)?;
        Ok(AttentionConfig { num_heads, num_kv_heads, head_dim, inv_freq })
    }
}

impl ModelConfig {
    /// Reads the contents of `config.json`, and rejects anything that the decoder does not
    /// implement.
    pub fn parse(json: &Value) -> Result<Self> {
        let model_type = json["model_type"].as_str().context("it has no `model_type`")?;
        let family = ModelFamily::find(model_type)?;
        ensure!(
            json["quantization_config"].is_null(),
            "quantised models are not supported; use the model's bf16 or f32 weights"
        );
        let raw = HuggingFaceConfig::deserialize(json)?;
        let activation = raw.hidden_act.as_deref().unwrap_or("silu");
        ensure!(activation == "silu", "the activation `{activation}` is not supported");
        ensure!(raw.use_sliding_window != Some(true), "`use_sliding_window` is not supported");

        let attention_bias = raw.attention_bias == Some(true);
        Ok(Self {
            vocab_size: raw.vocab_size,
            hidden_size: raw.hidden_size,
            intermediate_size: raw.intermediate_size,
            num_layers: raw.num_hidden_layers,
            attention: raw.attention_config(family)?,
            rms_norm_eps: raw.rms_norm_eps.unwrap_or(1e-6),
            tie_word_embeddings: raw.tie_word_embeddings == Some(true),
            max_position_embeddings: raw.max_position_embeddings,
            qkv_bias: family.qkv_bias.is_present(attention_bias),
            output_bias: family.output_bias.is_present(attention_bias),
            mlp_bias: raw.mlp_bias == Some(true),
            has_qk_norms: family.has_qk_norms,
        })
    }

    /// Returns a layer's query, key, value, output, gate, up and down projections, in that order.
    pub fn projections(&self, layer: usize) -> [ProjectionSpec; 7] {
        let q_size = self.attention.num_heads * self.attention.head_dim;
        let kv_size = self.attention.num_kv_heads * self.attention.head_dim;
        let projection = |name: &str, out_features, in_features, has_bias| ProjectionSpec {
            name: format!("model.layers.{layer}.{name}"),
            out_features,
            in_features,
            has_bias,
        };
        [
            projection("self_attn.q_proj", q_size, self.hidden_size, self.qkv_bias),
            projection("self_attn.k_proj", kv_size, self.hidden_size, self.qkv_bias),
            projection("self_attn.v_proj", kv_size, self.hidden_size, self.qkv_bias),
            projection("self_attn.o_proj", self.hidden_size, q_size, self.output_bias),
            projection("mlp.gate_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            projection("mlp.up_proj", self.intermediate_size, self.hidden_size, self.mlp_bias),
            projection("mlp.down_proj", self.hidden_size, self.intermediate_size, self.mlp_bias),
        ]
    }

    pub fn all_projections(&self) -> impl Iterator<Item = ProjectionSpec> {
        (0..self.num_layers).flat_map(|layer| self.projections(layer))
    }

    /// Returns the weight names of a layer's two norms: the one before attention, then the one
    /// before the MLP.
    pub fn norm_names(layer: usize) -> [String; 2] {
        ["input_layernorm", "post_attention_layernorm"]
            .map(|name| format!("model.layers.{layer}.{name}.weight"))
    }

    /// Returns the weight names of a layer's query norm and key norm, if the family has them.
    pub fn qk_norm_names(&self, layer: usize) -> Option<[String; 2]> {
        self.has_qk_norms.then(|| {
            ["q_norm", "k_norm"].map(|name| format!("model.layers.{layer}.self_attn.{name}.weight"))
        })
    }

    /// Returns the name and shape of every tensor that a checkpoint must hold.
    pub fn tensor_shapes(&self) -> Vec<(String, Vec<usize>)> {
        let embedding_shape = vec![self.vocab_size, self.hidden_size];
        let mut tensors = vec![
            (EMBEDDING.to_owned(), embedding_shape.clone()),
            (FINAL_NORM.to_owned(), vec![self.hidden_size]),
        ];
        if !self.tie_word_embeddings {
            tensors.push((LM_HEAD.to_owned(), embedding_shape));
        }
        let norms = (0..self.num_layers).flat_map(Self::norm_names);
        tensors.extend(norms.map(|name| (name, vec![self.hidden_size])));
        let qk_norms = (0..self.num_layers).filter_map(|layer| self.qk_norm_names(layer)).flatten();
        tensors.extend(qk_norms.map(|name| (name, vec![self.attention.head_dim])));
        for ProjectionSpec { name, out_features, in_features, has_bias } in self.all_projections() {
            tensors.push((format!("{name}.weight"), vec![out_features, in_features]));
            if has_bias {
                tensors.push((format!("{name}.bias"), vec![out_features]));
            }
        }
        tensors
    }
}
