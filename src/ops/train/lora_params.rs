//! The trainers' parameter `lora`, and the adapter that it describes.

use std::collections::BTreeSet;

use crate::model::StoredModel;
use crate::model::adapter::LoraAdapter;
use crate::ops::prelude::*;
use crate::text::quoted;

/// The value of `lora`: either a LoRA config, or `false` for full fine-tuning.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum LoraChoice {
    // This is always `false` once it has been read by `deserialize_normalized`.
    Enabled(bool),
    Params(LoraParams),
}

impl Default for LoraChoice {
    fn default() -> Self {
        Self::Params(LoraParams::default())
    }
}

impl LoraChoice {
    /// Reads `true` as the default parameters, so that both spellings have the same cache key.
    pub fn deserialize_normalized<'de, D: serde::Deserializer<'de>>(
        deserializer: D,
    ) -> Result<Self, D::Error> {
        Ok(match Self::deserialize(deserializer)? {
            Self::Enabled(true) => Self::default(),
            choice => choice,
        })
    }

    pub fn dropout(&self) -> f64 {
        match self {
            Self::Params(params) => params.dropout,
            Self::Enabled(_) => 0.0,
        }
    }
}

/// The parameters of a LoRA adapter, as in PEFT's `LoraConfig`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct LoraParams {
    /// The LoRA rank.
    #[schemars(range(min = 1, max = 4096))]
    rank: usize,
    /// The adapter's output is scaled by `alpha` / `rank`.
    #[schemars(extend("exclusiveMinimum" = 0))]
    alpha: f64,
    /// The dropout on the adapter's input. Only SFT and distillation use it.
    #[schemars(range(min = 0), extend("exclusiveMaximum" = 1))]
    dropout: f64,
    /// The projections to adapt, or `all-linear` for all of them. Where a model fuses several, as Phi-3
    /// does, naming one adapts the fused projection.
    #[schemars(length(min = 1))]
    targets: BTreeSet<String>,
}

impl Default for LoraParams {
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: 32.0,
            dropout: 0.0,
            targets: ["q_proj", "v_proj"].map(str::to_owned).into(),
        }
    }
}

impl LoraParams {
    /// Returns the adapter to train: the model's own if it has one, and otherwise a new one. A note
    /// tells the user if the model's own adapter overrides parameters that they set.
    pub fn initial_adapter(&self, job: &Job, model: &StoredModel) -> Result<LoraAdapter> {
        let targets: Vec<String> = self.targets.iter().cloned().collect();
        let seed = job.seed("adapter")?;
        let requested = LoraAdapter::new(&model.config, self.rank, self.alpha, &targets, seed)?;
        let Some(existing) = &model.adapter else { return Ok(requested) };

        let has_default_shape = Self { dropout: 0.0, ..self.clone() } == Self::default();
        if !has_default_shape && !have_same_shape(existing, &requested) {
            job.note(format!(
                "the model's own adapter (rank {}, alpha {}, on {}) was continued, \
                 instead of the one that `lora` describes",
                existing.rank,
                existing.alpha,
                quoted(existing.target_modules())
            ));
        }
        Ok(existing.clone())
    }
}

fn have_same_shape(a: &LoraAdapter, b: &LoraAdapter) -> bool {
    a.rank == b.rank && a.alpha == b.alpha && a.target_modules() == b.target_modules()
}
