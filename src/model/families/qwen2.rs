//! Qwen2 and Qwen2.5 differ from Llama by having biases on the query, key and value projections.

use super::{AttentionBias, ModelFamily};

pub const QWEN2: ModelFamily = ModelFamily {
    model_type: "qwen2",
    qkv_bias: AttentionBias::Always,
    output_bias: AttentionBias::Never,
    has_qk_norms: false,
    default_head_dim: None,
};
