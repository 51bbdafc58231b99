//! Qwen3.5 has Gated DeltaNet in three layers of four. The others have attention as in Qwen3, with
//! a gate on its output and RoPE on a part of each head.

use anyhow::{Result, ensure};
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::{
    Activation, DeltaNetConfig, MixerConfig, ModelConfig, QkNorm, ResidualConfig,
};

/// A GPU holds one row or column of a head's state in the registers of a warp.
const MAX_STATE_WIDTH: usize = 256;
const MAX_CONV_KERNEL_SIZE: usize = 64;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config.with_defaults(json!({
        "vocab_size": 248_320,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 32_768,
        "partial_rotary_factor": 0.25,
        "full_attention_interval": 4,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
    }));
    // Text has the same position on all three axes of the multimodal RoPE, which makes it a plain one.
    let rope = config.rope()?;
    let rotary_dim = rope.partial_rotary_dim(config.attention_heads()?.head_dim)?;
    let mut model = llama::decoder_with_rope(&config, &rope, rotary_dim)?;
    model.norm_weight_offset = 1.0;
    for (attention, _) in model.blocks_mut() {
        attention.qk_norm = Some(QkNorm::EachHead);
        attention.has_output_gate = true;
    }
    let delta_net = delta_net(&config)?;
    let interval = config.size("full_attention_interval")?;
    for (index, layer) in model.layers.iter_mut().enumerate() {
        if config.is_layer_of_type(
            index,
            "linear_attention",
            !(index + 1).is_multiple_of(interval),
        )? {
            layer.mixer = MixerConfig::DeltaNet(delta_net);
        }
    }
    Ok(model)
}

fn delta_net(config: &HuggingFaceConfig) -> Result<DeltaNetConfig> {
    ensure!(config.activation()? == Activation::Silu, "`hidden_act` must be `silu` in this family");
    let num_key_heads = config.size("linear_num_key_heads")?;
    let num_value_heads = config.size("linear_num_value_heads")?;
    ensure!(
        num_value_heads.is_multiple_of(num_key_heads),
        "{num_value_heads} linear value heads cannot share {num_key_heads} key heads"
    );
    let conv_kernel_size = config.size_up_to("linear_conv_kernel_dim", MAX_CONV_KERNEL_SIZE)?;
    ensure!(conv_kernel_size > 1, "`linear_conv_kernel_dim` is 1, and must be at least 2");
    Ok(DeltaNetConfig {
        residual: ResidualConfig::pre_norm("input_layernorm"),
        num_key_heads,
        num_value_heads,
        key_head_dim: config.size_up_to("linear_key_head_dim", MAX_STATE_WIDTH)?,
        value_head_dim: config.size_up_to("linear_value_head_dim", MAX_STATE_WIDTH)?,
        conv_kernel_size,
    })
}
