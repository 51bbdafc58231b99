//! SmolLM3 differs from Llama by leaving RoPE out of every fourth layer. Those layers may have a
//! sliding window.

use anyhow::{Context, Result};
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config.with_defaults(json!({
        "num_key_value_heads": 4,
        "rope_theta": 2_000_000.0,
        "no_rope_layer_interval": 4,
        "tie_word_embeddings": true,
    }));
    let mut model = llama::plain_decoder(&config)?;
    // Despite its name, this list has a 1 for each layer that has RoPE.
    let rope_flags: Option<Vec<u8>> = config.get("no_rope_layers")?;
    for (index, (attention, mlp)) in model.blocks_mut().enumerate() {
        let has_rope = match &rope_flags {
            Some(flags) => *flags.get(index).context("`no_rope_layers` is too short")? != 0,
            None => !(index + 1).is_multiple_of(config.size("no_rope_layer_interval")?),
        };
        if !has_rope {
            attention.rope = None;
        }
        let slides = !has_rope && config.flag("use_sliding_window")?;
        attention.heads.sliding_window = config.sliding_window(index, slides)?;
        mlp.bias = config.flag("mlp_bias")?;
    }
    Ok(model)
}
