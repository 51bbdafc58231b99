//! Describes the blocks of one layer.

use super::Rope;

/// One layer: a block that mixes tokens, and then a block that works on each token alone.
#[derive(Clone, Debug)]
pub struct LayerConfig {
    pub mixer: MixerConfig,
    pub mlp: MlpConfig,
    /// Whether the layer's output is multiplied by a stored number, `layer_scalar`.
    pub has_output_scale: bool,
}

/// The block of a layer that mixes tokens.
#[derive(Clone, Debug)]
#[expect(clippy::large_enum_variant, reason = "most layers have the large one")]
pub enum MixerConfig {
    Attention(AttentionBlockConfig),
    DeltaNet(DeltaNetConfig),
}

/// How a block joins the residual stream: `x + scale · post_norm(block(pre_norm(x)))`.
/// A norm is given by its name within the layer.
#[derive(Clone, Copy, Debug, PartialEq)]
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
    /// Whether each value head goes through an RMSNorm that has no weight.
    pub has_value_norm: bool,
    pub kv_source: KvSource,
    /// Whether `q_proj` gives a gate after each head, whose sigmoid multiplies that head's output.
    pub has_output_gate: bool,
    /// Whether one `qkv_proj` takes the place of `q_proj`, `k_proj` and `v_proj`.
    pub is_fused: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
}

/// Where an attention block gets its keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvSource {
    Projections,
    /// There is no `v_proj`. The output of `k_proj` serves as both, before any norm.
    KeyProjection,
    /// They are those of this earlier layer, which has the same `heads`.
    Layer(usize),
}

/// A Gated DeltaNet block. All those of one model are alike.
/// `num_value_heads` is a multiple of `num_key_heads`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNetConfig {
    /// This has only a norm before the block.
    pub residual: ResidualConfig,
    pub num_key_heads: usize,
    pub num_value_heads: usize,
    pub key_head_dim: usize,
    pub value_head_dim: usize,
    /// How many tokens the convolution reads, including the present one. It is at least 2.
    pub conv_kernel_size: usize,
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

/// The activation function of a gate. `cuda/elementwise.cu` lists these in the same order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    /// GELU in its tanh approximation.
    GeluTanh,
    Sigmoid,
}

impl LayerConfig {
    pub fn attention(&self) -> Option<&AttentionBlockConfig> {
        match &self.mixer {
            MixerConfig::Attention(attention) => Some(attention),
            MixerConfig::DeltaNet(_) => None,
        }
    }

    pub fn delta_net(&self) -> Option<DeltaNetConfig> {
        match self.mixer {
            MixerConfig::Attention(_) => None,
            MixerConfig::DeltaNet(delta_net) => Some(delta_net),
        }
    }

    /// Returns the layer's attention, if it has keys and values of its own.
    pub fn cached_attention(&self) -> Option<AttentionConfig> {
        let attention = self.attention()?;
        (!matches!(attention.kv_source, KvSource::Layer(_))).then_some(attention.heads)
    }
}

impl DeltaNetConfig {
    /// Returns the width of a token's keys, which is also that of its queries.
    pub fn key_size(&self) -> usize {
        self.num_key_heads * self.key_head_dim
    }

    pub fn value_size(&self) -> usize {
        self.num_value_heads * self.value_head_dim
    }

    /// Returns the width of the convolution, which covers the queries, the keys and the values.
    pub fn conv_size(&self) -> usize {
        2 * self.key_size() + self.value_size()
    }

    /// Returns how many value heads share one key head.
    pub fn num_groups(&self) -> usize {
        self.num_value_heads / self.num_key_heads
    }

    /// Returns the size of one sequence's recurrent state, over all heads.
    pub fn state_size(&self) -> usize {
        self.key_head_dim * self.value_size()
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
