//! Describes a model's architecture layer by layer. `families` fills this in from `config.json`,
//! and the decoder reads nothing else, so it never needs to know a family's name.

mod layer;
mod rope;
mod tensor_names;
mod tensors;

pub use self::layer::{
    Activation, AttentionBlockConfig, AttentionConfig, DeltaNetConfig, KvSource, LayerConfig,
    MixerConfig, MlpConfig, QkNorm, ResidualConfig,
};
pub use self::rope::{Rope, RopeParameters};
pub use self::tensor_names::{LM_HEAD, NESTED_TEXT_MODEL};
pub use self::tensors::{NormSpec, ProjectionSpec};

/// The architecture of a supported model, with every default and every rule of its family applied.
#[derive(Clone, Debug)]
pub struct ModelConfig {
    /// The path in transformers of the module that holds the embedding and the layers.
    pub root_module: &'static str,
    pub vocab_size: usize,
    pub hidden_size: usize,
    /// There is at least one layer. They may differ from each other.
    pub layers: Vec<LayerConfig>,
    pub rms_norm_eps: f32,
    /// This is added to the stored weight of every norm but those of Gated DeltaNet.
    pub norm_weight_offset: f32,
    /// The embedding of each token is multiplied by this.
    pub embedding_scale: f32,
    /// The logits are multiplied by this, before any `logits_softcap`.
    pub logits_scale: f32,
    /// A cap `c` replaces each logit `x` with `c · tanh(x / c)`.
    pub logits_softcap: Option<f32>,
    pub tie_word_embeddings: bool,
    /// The width of each layer's own embedding of a token, in a model that has such embeddings.
    pub per_layer_input_size: Option<usize>,
    pub max_position_embeddings: usize,
}

impl ModelConfig {
    /// Returns the longest input that uses LongRoPE's short frequencies, or `usize::MAX` without
    /// LongRoPE. A longer input shares no cached prefix with a shorter one.
    pub fn max_short_context(&self) -> usize {
        self.ropes().filter_map(Rope::max_short_context).min().unwrap_or(usize::MAX)
    }

    /// Returns the RoPE of each layer that has one.
    pub fn ropes(&self) -> impl Iterator<Item = &Rope> {
        self.layers.iter().filter_map(|layer| layer.attention()?.rope.as_ref())
    }

    /// Returns the two blocks of each layer that has attention, for a family to change.
    pub fn blocks_mut(
        &mut self,
    ) -> impl Iterator<Item = (&mut AttentionBlockConfig, &mut MlpConfig)> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            MixerConfig::Attention(attention) => Some((attention, &mut layer.mlp)),
            MixerConfig::DeltaNet(_) => None,
        })
    }

    /// Returns the bytes of one sequence's recurrent states in all layers.
    pub fn recurrent_state_bytes(&self) -> usize {
        let blocks = self.layers.iter().filter_map(LayerConfig::delta_net);
        let sizes = blocks
            .map(|block| block.state_size() + (block.conv_kernel_size - 1) * block.conv_size());
        size_of::<f32>() * sizes.sum::<usize>()
    }

    /// Returns whether a later layer attends to the keys and values of `layer`.
    pub fn is_kv_shared(&self, layer: usize) -> bool {
        let mut blocks = self.layers.iter().filter_map(LayerConfig::attention);
        blocks.any(|attention| attention.kv_source == KvSource::Layer(layer))
    }

    /// Returns the last layer that keeps something of a token for later tokens. Only layers that
    /// share keys and values follow it.
    pub fn last_caching_layer(&self) -> usize {
        let caches =
            |layer: &LayerConfig| layer.cached_attention().is_some() || layer.delta_net().is_some();
        self.layers.iter().rposition(caches).unwrap_or(0)
    }
}
