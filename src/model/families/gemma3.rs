//! Gemma 3 differs from Gemma 2 by normalising queries and keys in place of capping their scores.
//! Five layers in six have a sliding window, and a RoPE of their own.

use anyhow::Result;
use serde_json::json;

use super::gemma2;
use super::hugging_face::HuggingFaceConfig;
use crate::model::config::{ModelConfig, QkNorm, Rope};

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = gemma2::with_gemma_defaults(config).with_defaults(json!({
        "vocab_size": 262_208,
        "max_position_embeddings": 131_072,
        "rope_theta": 1_000_000.0,
        "rope_local_base_freq": 10_000.0,
        "sliding_window_pattern": 6,
    }));
    let mut model = gemma2::gemma_decoder(&config)?;
    let pattern = config.size("sliding_window_pattern")?;
    let sliding_rope = config.sliding_rope("rope_local_base_freq")?;
    for (index, (attention, _)) in model.blocks_mut().enumerate() {
        attention.qk_norm = Some(QkNorm::EachHead);
        attention.heads.sliding_window =
            config.sliding_window(index, !(index + 1).is_multiple_of(pattern))?;
        if attention.heads.sliding_window.is_some() {
            attention.rope = Some(Rope::new(&sliding_rope, attention.heads.head_dim)?);
        }
    }
    Ok(model)
}

/// Describes the text model inside a checkpoint that also reads images.
pub fn describe_multimodal(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let model = config.with_defaults(json!({"tie_word_embeddings": true})).text_model(describe)?;
    // transformers leaves the cap out of this kind of model.
    Ok(ModelConfig { logits_softcap: None, ..model })
}
