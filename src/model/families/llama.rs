//! The Llama family, which includes SmolLM2: the plain decoder that the other families vary.

use super::{AttentionBias, ModelFamily};

pub const LLAMA: ModelFamily = ModelFamily {
    model_type: "llama",
    qkv_bias: AttentionBias::FromConfig,
    output_bias: AttentionBias::FromConfig,
    has_qk_norms: false,
    default_head_dim: None,
};
