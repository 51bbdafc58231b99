//! Converts a weight between the name and layout of transformers and those of llama.cpp.

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::architecture::{Architecture, attention_of};
use crate::model::config::{LM_HEAD, ModelConfig};

/// llama.cpp knows Gemma 3 27B by its number of layers, and scales its attention in another way.
const GEMMA_27B_LAYERS: usize = 62;

/// Each module of a layer, with its name in llama.cpp. Gemma's norms are in `GEMMA_MODULES`.
const MODULES: [(&str, &str); 11] = [
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
];
const GEMMA_MODULES: [(&str, &str); 3] = [
    ("post_attention_layernorm", "post_attention_norm"),
    ("pre_feedforward_layernorm", "ffn_norm"),
    ("post_feedforward_layernorm", "post_ffw_norm"),
];

pub struct TensorLayout {
    /// The name in llama.cpp.
    pub name: String,
    /// If this is set, the two halves of each head of this width are interleaved, because llama.cpp
    /// rotates neighbouring elements.
    interleaved_head_dim: Option<usize>,
    /// llama.cpp stores `(weight + offset) * scale`.
    offset: f64,
    scale: f64,
}

impl TensorLayout {
    pub fn new(architecture: Architecture, config: &ModelConfig, name: &str) -> Result<Self> {
        let name = gguf_name(architecture, config, name)
            .with_context(|| format!("`{name}` has no name in GGUF"))?;
        let heads = attention_of(&config.layers[0])?.heads;
        let is_rotated = name.contains(".attn_q.") || name.contains(".attn_k.");
        let mut scale = 1.0;
        // llama.cpp has no setting for the scale of the scores, so the queries' norm makes up for it.
        if architecture == Architecture::Gemma3 && name.contains("attn_q_norm") {
            let width = if config.layers.len() == GEMMA_27B_LAYERS {
                config.hidden_size / heads.num_heads
            } else {
                heads.head_dim
            };
            scale = f64::from(heads.scale / (width as f64).sqrt().recip() as f32);
        }
        Ok(Self {
            interleaved_head_dim: (architecture == Architecture::Llama && is_rotated)
                .then_some(heads.head_dim),
            offset: if name.ends_with("norm.weight") {
                config.norm_weight_offset.into()
            } else {
                0.0
            },
            scale,
            name,
        })
    }

    /// Returns `weight` as llama.cpp stores it.
    pub fn convert(&self, weight: &Tensor) -> Result<Tensor> {
        match self.interleaved_head_dim {
            Some(head_dim) => transpose_within_heads(weight, 2, head_dim / 2),
            None if self.offset == 0.0 => Ok(weight.clone()),
            None => Ok(((weight + self.offset)? * self.scale)?),
        }
    }

    /// Undoes `convert`.
    pub fn restore(&self, stored: &Tensor) -> Result<Tensor> {
        match self.interleaved_head_dim {
            Some(head_dim) => transpose_within_heads(stored, head_dim / 2, 2),
            None => Ok(stored.affine(self.scale.recip(), -self.offset)?),
        }
    }
}

/// Reorders the rows of each head, which are taken as an `outer` by `inner` grid, by transposing it.
fn transpose_within_heads(weight: &Tensor, outer: usize, inner: usize) -> Result<Tensor> {
    let num_heads = weight.dim(0)? / (outer * inner);
    Ok(weight.reshape((num_heads, outer, inner, ()))?.transpose(1, 2)?.reshape(weight.shape())?)
}

fn gguf_name(architecture: Architecture, config: &ModelConfig, name: &str) -> Option<String> {
    if name == LM_HEAD {
        return Some("output.weight".to_owned());
    }
    let (path, suffix) = name.strip_prefix(config.root_module)?.rsplit_once('.')?;
    let module = match path {
        ".embed_tokens" => "token_embd".to_owned(),
        ".norm" => "output_norm".to_owned(),
        _ => {
            let (layer, module) = path.strip_prefix(".layers.")?.split_once('.')?;
            let own = GEMMA_MODULES.iter().filter(|_| architecture == Architecture::Gemma3);
            let (_, renamed) = own.chain(&MODULES).find(|(original, _)| *original == module)?;
            format!("blk.{layer}.{renamed}")
        }
    };
    Some(format!("{module}.{suffix}"))
}
