//! Describes a model's architecture layer by layer. `families` fills this in from `config.json`,
//! and the decoder reads nothing else, so it never needs to know a family's name.

mod rope;
mod tensors;

pub use self::rope::{Rope, RopeParameters};
pub use self::tensors::{
    LM_HEAD, NESTED_TEXT_MODEL, NormSpec, ProjectionSpec, current_tensor_name,
};

/// The architecture of a supported model, with every default and every rule of its family applied.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The path in transformers of the module that holds the embedding and the layers.
    pub root_module: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// There is at least one layer. They may differ in everything but `hidden_size`.
    pub layers: Vec<LayerConfig>,
    pub rms_norm_eps: f32,
    /// This is added to the stored weight of every norm.
    pub norm_weight_offset: f32,
    /// The embedding of each token is multiplied by this.
    pub embedding_scale: f32,
    /// The logits are multiplied by this, before any `logits_softcap`.
    pub logits_scale: f32,
    /// A cap `c` replaces each logit `x` with `c · tanh(x / c)`.
    pub logits_softcap: Option<f32>,
    pub tie_word_embeddings: bool,
    pub max_position_embeddings: usize,
}

/// One layer: a block that mixes tokens, and then a block that works on each token alone.
#[derive(Clone, Debug)]
pub struct LayerConfig {
    pub attention: AttentionBlockConfig,
    pub mlp: MlpConfig,
}

/// How a block joins the residual stream: `x + scale · post_norm(block(pre_norm(x)))`.
/// A norm is given by its name within the layer.
#[derive(Clone, Copy, Debug)]
pub struct ResidualConfig {
    pub pre_norm: Option<&'static str>,
    pub post_norm: Option<&'static str>,
    pub scale: f32,
}

/// A self-attention block with its projections.
#[derive(Clone, Debug)]
pub struct AttentionBlockConfig {
    pub residual: ResidualConfig,
    pub heads: AttentionConfig,
    /// A layer without RoPE has no position embedding at all.
    pub rope: Option<Rope>,
    pub qk_norm: Option<QkNorm>,
    /// Whether one `qkv_proj` takes the place of `q_proj`, `k_proj` and `v_proj`.
    pub is_fused: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

/// What the RMSNorms `q_norm` and `k_norm` normalise, before RoPE.
#[derive(Clone, Copy, Debug)]
pub enum QkNorm {
    EachHead,
    AllHeads,
}

/// What a back end needs to compute attention from queries, keys and values.
/// `num_heads` is a multiple of `num_kv_heads`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub num_heads: usize,
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// The scores are multiplied by this, before any `softcap`.
    pub scale: f32,
    /// A cap `c` replaces each score `x` with `c · tanh(x / c)`.
    pub softcap: Option<f32>,
    /// How many tokens a query sees, including its own. Without a window it sees all earlier ones.
    pub sliding_window: Option<usize>,
}

/// A gated MLP block: `down_proj(activation(gate_proj(x)) * up_proj(x))`.
#[derive(Clone, Copy, Debug)]
pub struct MlpConfig {
    pub residual: ResidualConfig,
    pub intermediate_size: usize,
    pub activation: Activation,
    /// Whether one `gate_up_proj` takes the place of `gate_proj` and `up_proj`.
    pub is_fused: bool,
    pub bias: bool,
}

/// The activation function of an MLP's gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU in its tanh approximation.
    GeluTanh,
}

impl ModelConfig {
    /// Returns the longest input that uses LongRoPE's short frequencies. Without LongRoPE, no
    /// input is longer.
    pub fn max_short_context(&self) -> usize {
        let ropes = self.layers.iter().filter_map(|layer| layer.attention.rope.as_ref());
        ropes.filter_map(Rope::max_short_context).min().unwrap_or(usize::MAX)
    }
}

impl ResidualConfig {
    /// Returns the usual arrangement, with one norm before the block.
    pub const fn pre_norm(name: &'static str) -> Self {
        Self { pre_norm: Some(name), post_norm: None, scale: 1.0 }
    }
}

impl AttentionConfig {
    /// Returns how many query heads share one key/value head.
    pub fn num_kv_groups(&self) -> usize {
        self.num_heads / self.num_kv_heads
    }

    /// Returns the width of a token's queries.
    pub fn q_size(&self) -> usize {
        self.num_heads * self.head_dim
    }

    /// Returns the width of a token's keys, which is also that of its values.
    pub fn kv_size(&self) -> usize {
        self.num_kv_heads * self.head_dim
    }

    /// Returns the positions that the query at `position` attends to.
    pub fn visible_positions(&self, position: usize) -> std::ops::Range<usize> {
        let end = position + 1;
        self.sliding_window.map_or(0, |window| end.saturating_sub(window))..end
    }
}
