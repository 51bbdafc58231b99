//! The Llama family, which includes SmolLM2: the plain decoder that the other families vary.

use anyhow::Result;

use super::hugging_face::HuggingFaceConfig;
use crate::model::config::{
    AttentionBlockConfig, KvSource, LayerConfig, MixerConfig, MlpConfig, ModelConfig,
    ResidualConfig, Rope, RopeParameters,
};

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let mut model = plain_decoder(&config)?;
    for (_, mlp) in model.blocks_mut() {
        mlp.bias = config.flag("mlp_bias")?;
    }
    Ok(model)
}

/// Returns a decoder whose layers are all alike, with full attention and no biases in the MLP.
pub fn plain_decoder(config: &HuggingFaceConfig) -> Result<ModelConfig> {
    decoder_with_rope(config, &config.rope()?, config.attention_heads()?.head_dim)
}

/// Does as `plain_decoder`, with a RoPE that turns `rotary_dim` elements of each head.
pub fn decoder_with_rope(
    config: &HuggingFaceConfig,
    rope: &RopeParameters,
    rotary_dim: usize,
) -> Result<ModelConfig> {
    let attention = AttentionBlockConfig {
        residual: ResidualConfig::pre_norm("input_layernorm"),
        heads: config.attention_heads()?,
        rope: Some(Rope::new(rope, rotary_dim)?),
        qk_norm: None,
        has_value_norm: false,
        kv_source: KvSource::Projections,
        has_output_gate: false,
        is_fused: false,
        qkv_bias: config.flag("attention_bias")?,
        output_bias: config.flag("attention_bias")?,
    };
    let mlp = MlpConfig {
        residual: ResidualConfig::pre_norm("post_attention_layernorm"),
        intermediate_size: config.size("intermediate_size")?,
        activation: config.activation()?,
        is_fused: false,
        bias: false,
    };
    // Users turn YaRN on without raising `max_position_embeddings`, as Qwen's model cards tell them to.
    let yarn_length = match rope.rope_type.as_str() {
        "yarn" => (rope.context_factor() * rope.original_max_position_embeddings as f32) as usize,
        _ => 0,
    };
    let layer =
        LayerConfig { mixer: MixerConfig::Attention(attention), mlp, has_output_scale: false };
    Ok(ModelConfig {
        root_module: "model",
        vocab_size: config.size("vocab_size")?,
        hidden_size: config.size("hidden_size")?,
        layers: vec![layer; config.num_layers()?],
        rms_norm_eps: config.get("rms_norm_eps")?.unwrap_or(1e-6),
        norm_weight_offset: 0.0,
        embedding_scale: 1.0,
        logits_scale: 1.0,
        logits_softcap: None,
        tie_word_embeddings: config.flag("tie_word_embeddings")?,
        per_layer_input_size: None,
        max_position_embeddings: rope.max_position_embeddings.max(yarn_length),
    })
}
