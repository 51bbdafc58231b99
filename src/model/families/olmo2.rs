//! OLMo 2 differs from Llama by normalising each block's output in place of its input, and by
//! normalising queries and keys across all heads.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::{ModelConfig, QkNorm, ResidualConfig};

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    olmo_decoder(&config.with_defaults(json!({"rms_norm_eps": 1e-5})))
}

/// Returns what OLMo 2 and OLMo 3 have in common.
pub fn olmo_decoder(config: &HuggingFaceConfig) -> Result<ModelConfig> {
    let post_norm = |name| ResidualConfig { pre_norm: None, post_norm: Some(name), scale: 1.0 };
    let mut model = llama::plain_decoder(config)?;
    for (attention, mlp) in model.blocks_mut() {
        attention.qk_norm = Some(QkNorm::AllHeads);
        attention.residual = post_norm("post_attention_layernorm");
        mlp.residual = post_norm("post_feedforward_layernorm");
    }
    Ok(model)
}
