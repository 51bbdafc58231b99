//! The precisions in which a model can be loaded, and what follows from each.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How frozen weights are held. Whatever is trained is always f32.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Precision {
    #[default]
    Bf16,
    F32,
    Int8,
    Int4,
}

impl Precision {
    pub fn bits_per_weight(self) -> f64 {
        match self {
            Self::F32 => 32.0,
            Self::Bf16 => 16.0,
            Self::Int8 => 8.0,
            Self::Int4 => 4.5,
        }
    }

    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Int8 | Self::Int4)
    }

    /// Returns the precision of the embedding and the LM head, whose errors go straight to the logits.
    pub fn of_embeddings(self) -> Self {
        if self == Self::Int4 { Self::Int8 } else { self }
    }

    /// Returns whether the KV cache, and the larger activations that training saves, are bf16.
    pub fn rounds_activations(self) -> bool {
        self != Self::F32
    }

    /// Returns the size of one number in the KV cache, or in the larger saved activations.
    pub fn activation_bytes(self) -> usize {
        if self.rounds_activations() { 2 } else { 4 }
    }
}
