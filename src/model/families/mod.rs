//! The supported model families, with one file each that says how the family differs from the
//! others.
//!
//! Every family runs on the same decoder. To add one, copy `qwen3.rs`, list it in `FAMILIES`, and
//! compare it with a reference implementation in `model/tests/logits.rs`. A difference that
//! `ModelFamily` cannot express needs a new field here, which `config.rs` passes on to the decoder.

mod llama;
mod qwen2;
mod qwen3;

use anyhow::{Context, Result, ensure};

use crate::text::quoted;

const FAMILIES: &[ModelFamily] = &[llama::LLAMA, qwen2::QWEN2, qwen3::QWEN3];

/// The `model_type` of the sentiment classifier, which is not a decoder and so is not a family.
pub const DISTILBERT: &str = "distilbert";

/// What transformers hard-codes for one architecture, and its `config.json` therefore leaves
/// unsaid.
pub struct ModelFamily {
    /// The value of `model_type` in `config.json` that selects this family.
    pub model_type: &'static str,
    /// Whether `q_proj`, `k_proj` and `v_proj` have biases.
    pub qkv_bias: AttentionBias,
    /// Whether `o_proj` has a bias.
    pub output_bias: AttentionBias,
    /// Whether each query and key head goes through an RMSNorm (`q_norm`, `k_norm`) before RoPE.
    pub has_qk_norms: bool,
    /// The `head_dim` of a config that gives none. `None` means
    /// `hidden_size / num_attention_heads`.
    pub default_head_dim: Option<usize>,
}

/// A family's rule for whether an attention projection has a bias.
#[derive(Clone, Copy)]
pub enum AttentionBias {
    Always,
    Never,
    /// The projection has a bias if `config.json` sets `attention_bias`.
    FromConfig,
}

impl AttentionBias {
    /// Applies the rule to a config's value of `attention_bias`.
    pub fn is_present(self, attention_bias: bool) -> bool {
        match self {
            Self::Always => true,
            Self::Never => false,
            Self::FromConfig => attention_bias,
        }
    }
}

impl ModelFamily {
    /// Returns the family with this `model_type`, or an error that lists the supported ones.
    pub fn find(model_type: &str) -> Result<&'static Self> {
        ensure!(
            model_type != DISTILBERT,
            "a DistilBERT classifier can only be the `sentiment` of a gate; use a language model here"
        );
        FAMILIES.iter().find(|family| family.model_type == model_type).with_context(|| {
            let names: Vec<&str> = FAMILIES.iter().map(|family| family.model_type).collect();
            let (others, last) = names.split_at(names.len() - 1);
            format!(
                "the architecture `{model_type}` is not supported; use a {} or {} model",
                quoted(others),
                quoted(last)
            )
        })
    }
}
