//! Qwen3 differs from Qwen2 by normalising each query and key head, and by having no biases.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::qwen2;
use crate::model::config::{ModelConfig, QkNorm};

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let mut model = qwen2::qwen_decoder(config.with_defaults(json!({"head_dim": 128})))?;
    for (attention, _) in model.blocks_mut() {
        attention.qk_norm = Some(QkNorm::EachHead);
    }
    Ok(model)
}
