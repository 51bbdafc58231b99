//! Qwen2 and Qwen2.5 differ from Llama by having biases on the query, key and value projections.
//! Their upper layers may have a sliding window.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let mut model = qwen_decoder(config)?;
    for (attention, _) in model.blocks_mut() {
        attention.qkv_bias = true;
        attention.output_bias = false;
    }
    Ok(model)
}

/// Returns what Qwen2 and Qwen3 have in common.
pub fn qwen_decoder(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config.with_defaults(json!({"sliding_window": 4096, "max_window_layers": 28}));
    let mut model = llama::plain_decoder(&config)?;
    if config.flag("use_sliding_window")? {
        let first_sliding: usize = config.require("max_window_layers")?;
        for (index, (attention, _)) in model.blocks_mut().enumerate() {
            attention.heads.sliding_window =
                config.sliding_window(index, index >= first_sliding)?;
        }
    }
    Ok(model)
}
