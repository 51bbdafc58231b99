//! The AdamW parameters that the trainers share.

use crate::ops::prelude::*;
use crate::train::adamw::AdamWConfig;

// The parameters of AdamW whose defaults are the same for every trainer. This is not a doc comment,
// because schemars would make it the description of each trainer that flattens this struct.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct AdamWParams {
    /// AdamW's weight decay. It is not applied to biases and norm weights.
    #[schemars(range(min = 0))]
    weight_decay: f64,
    /// AdamW's β₁ and β₂.
    #[schemars(inner(range(min = 0, max = 0.999_999)))]
    betas: [f64; 2],
}

impl Default for AdamWParams {
    fn default() -> Self {
        Self { weight_decay: 0.01, betas: [0.9, 0.999] }
    }
}

impl AdamWParams {
    /// Returns the full config. `max_grad_norm` is separate because its default varies by trainer.
    pub fn to_config(&self, max_grad_norm: f64) -> AdamWConfig {
        AdamWConfig { betas: self.betas, weight_decay: self.weight_decay, max_grad_norm }
    }
}
