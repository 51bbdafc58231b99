//! Phi-3, Phi-3.5 and Phi-4 differ from Llama by fusing their projections. They may rotate only a
//! part of each head, scale that with LongRoPE, and have a sliding window.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config
        .with_defaults(json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}));
    let mut rope = config.rope()?;
    // The first Phi-3 checkpoints had these names for LongRoPE.
    if ["su", "yarn"].contains(&rope.rope_type.as_str()) {
        rope.rope_type = "longrope".to_owned();
    }
    let rotary_dim = rope.partial_rotary_dim(config.attention_heads()?.head_dim)?;
    let mut model = llama::decoder_with_rope(&config, &rope, rotary_dim)?;
    for (index, (attention, mlp)) in model.blocks_mut().enumerate() {
        attention.heads.sliding_window = config.sliding_window(index, true)?;
        attention.qkv_bias = false;
        attention.output_bias = false;
        attention.is_fused = true;
        mlp.is_fused = true;
    }
    Ok(model)
}
