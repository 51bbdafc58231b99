//! The supported model families, with one file each that turns its `config.json` into a
//! `ModelConfig`.
//!
//! Every family runs on the same decoder. To add one, copy `granite.rs`, list it in `FAMILIES`, and
//! add a config to `model/tests/family_configs.rs`, which is then compared with transformers. A difference
//! that `ModelConfig` cannot express needs a new field there.

mod gemma2;
mod gemma3;
mod gemma4;
mod granite;
mod hugging_face;
mod llama;
mod mistral;
mod olmo2;
mod olmo3;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod smollm3;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use self::hugging_face::HuggingFaceConfig;
use super::config::ModelConfig;
use crate::text::quoted;

/// Each `model_type`, with the function that describes a model of that type.
const FAMILIES: &[(&str, DescribeFn)] = &[
    ("llama", llama::describe),
    ("mistral", mistral::describe),
    ("qwen2", qwen2::describe),
    ("qwen3", qwen3::describe),
    ("qwen3_5", |config| config.text_model(qwen3_5::describe)),
    ("qwen3_5_text", qwen3_5::describe),
    ("gemma2", gemma2::describe),
    ("gemma3", gemma3::describe_multimodal),
    ("gemma3_text", gemma3::describe),
    ("gemma4", |config| config.text_model(gemma4::describe)),
    ("gemma4_text", gemma4::describe),
    ("phi3", phi3::describe),
    ("olmo2", olmo2::describe),
    ("olmo3", olmo3::describe),
    ("smollm3", smollm3::describe),
    ("granite", granite::describe),
];

type DescribeFn = fn(HuggingFaceConfig) -> Result<ModelConfig>;

/// The `model_type` of the sentiment classifier, which is not a decoder and so is not a family.
pub const DISTILBERT: &str = "distilbert";

/// Reads the contents of `config.json`, and rejects anything that the decoder does not implement.
pub fn describe(json: &Value) -> Result<ModelConfig> {
    let model_type = json["model_type"].as_str().context("it has no `model_type`")?;
    ensure!(
        model_type != DISTILBERT,
        "a DistilBERT classifier can only be the `sentiment` of a gate; use a language model here"
    );
    let has_experts = |config: &Value| config["enable_moe_block"] == true;
    ensure!(
        !(model_type.contains("_moe") || has_experts(json) || has_experts(&json["text_config"])),
        "this `{model_type}` model is a mixture of experts, which is not supported; use a dense model"
    );
    let (_, describe) = FAMILIES.iter().find(|(name, _)| *name == model_type).with_context(|| {
        format!(
            "the architecture `{model_type}` is not supported; use a model whose `model_type` is one of {}",
            quoted(FAMILIES.iter().map(|(name, _)| name))
        )
    })?;
    ensure!(
        json["quantization_config"].is_null(),
        "quantised models are not supported; use the model's bf16 or f32 weights"
    );
    describe(HuggingFaceConfig::new(json))
}
