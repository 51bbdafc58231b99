//! Gemma 2 has a norm on each side of every block, scaled embeddings, and soft caps on its
//! attention scores and its logits. Every other layer has a sliding window.

use anyhow::{Result, ensure};
use serde_json::json;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub const IS_ENCODER: &str =
    "`use_bidirectional_attention` is not supported: it makes an encoder, which cannot generate";

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let config = with_gemma_defaults(config).with_defaults(json!({
        "vocab_size": 256_000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }));
    let mut model = gemma_decoder(&config)?;
    for (index, (attention, _)) in model.blocks_mut().enumerate() {
        let heads = &mut attention.heads;
        heads.sliding_window = config.sliding_window(index, index.is_multiple_of(2))?;
        heads.softcap = config.get("attn_logit_softcapping")?;
    }
    Ok(model)
}

/// Fills in the defaults that Gemma 2 and Gemma 3 share. Their published configs rely on them.
pub fn with_gemma_defaults(config: HuggingFaceConfig) -> HuggingFaceConfig {
    config.with_defaults(json!({
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "sliding_window": 4096,
        "tie_word_embeddings": true,
    }))
}

/// Returns what Gemma 2 and Gemma 3 have in common.
pub fn gemma_decoder(config: &HuggingFaceConfig) -> Result<ModelConfig> {
    ensure!(!config.flag("use_bidirectional_attention")?, IS_ENCODER);
    let mut model = four_norm_decoder(config)?;
    model.norm_weight_offset = 1.0;
    for (attention, _) in model.blocks_mut() {
        attention.heads.scale = config.require::<f32>("query_pre_attn_scalar")?.sqrt().recip();
    }
    Ok(model)
}

/// Returns what every Gemma has: scaled embeddings, a cap on the logits, and four norms in a layer.
pub fn four_norm_decoder(config: &HuggingFaceConfig) -> Result<ModelConfig> {
    let mut model = llama::plain_decoder(config)?;
    model.embedding_scale = (model.hidden_size as f32).sqrt();
    model.logits_softcap = config.get("final_logit_softcapping")?;
    for (attention, mlp) in model.blocks_mut() {
        attention.residual.post_norm = Some("post_attention_layernorm");
        mlp.residual.pre_norm = Some("pre_feedforward_layernorm");
        mlp.residual.post_norm = Some("post_feedforward_layernorm");
    }
    Ok(model)
}
