//! OLMo 3 differs from OLMo 2 by a sliding window in three layers of four. Only the other layers
//! have their RoPE scaled.

use anyhow::Result;
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::olmo2;
use crate::model::config::{ModelConfig, Rope};

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = config.with_defaults(json!({
        "rms_norm_eps": 1e-5,
        "rope_theta": 500_000.0,
        "sliding_window": 4096,
    }));
    let mut model = olmo2::olmo_decoder(&config)?;
    let sliding_rope = config.sliding_rope("rope_theta")?;
    for (index, (attention, _)) in model.blocks_mut().enumerate() {
        attention.heads.sliding_window =
            config.sliding_window(index, !(index + 1).is_multiple_of(4))?;
        if attention.heads.sliding_window.is_some() {
            attention.rope = Some(Rope::new(&sliding_rope, attention.heads.head_dim)?);
        }
    }
    Ok(model)
}
