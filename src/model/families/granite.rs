//! Granite differs from Llama by four constant factors.

use anyhow::Result;

use super::hugging_face::HuggingFaceConfig;
use super::llama;
use crate::model::config::ModelConfig;

pub fn describe(config: HuggingFaceConfig) -> Result<ModelConfig> {
    let factor = |name: &str| config.get::<f32>(name).map(|factor| factor.unwrap_or(1.0));
    let mut model = llama::plain_decoder(&config)?;
    model.embedding_scale = factor("embedding_multiplier")?;
    model.logits_scale = factor("logits_scaling")?.recip();
    for (attention, mlp) in model.blocks_mut() {
        attention.heads.scale = factor("attention_multiplier")?;
        attention.residual.scale = factor("residual_multiplier")?;
        mlp.residual.scale = factor("residual_multiplier")?;
        mlp.bias = config.flag("mlp_bias")?;
    }
    Ok(model)
}
