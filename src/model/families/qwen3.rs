//! Qwen3 differs from Llama by normalising each query and key head, and by its default `head_dim`.

use super::{AttentionBias, ModelFamily};

pub const QWEN3: ModelFamily = ModelFamily {
    model_type: "qwen3",
    qkv_bias: AttentionBias::FromConfig,
    output_bias: AttentionBias::FromConfig,
    has_qk_norms: true,
    default_head_dim: Some(128),
};
