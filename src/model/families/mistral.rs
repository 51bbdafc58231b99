//! Mistral differs from Llama by a sliding window in every layer, which later models set to null.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config.with_defaults(json!({"num_key_value_heads": 8, "sliding_window": 4096}));
    let mut model = llama::plain_decoder(&config)?;
    for (index, (attention, _)) in model.blocks_mut().enumerate() {
        attention.heads.sliding_window = config.sliding_window(index, true)?;
        attention.qkv_bias = false;
        attention.output_bias = false;
    }
    Ok(model)
}
