//! `train.grpo` runs GRPO. Most of its parameters are in `rl_trainer.rs`.

use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::rl::RlAlgorithm;
use crate::train::rl::grpo::{self, LossAveraging};

/// Runs group relative policy optimisation (GRPO).
///
/// A sample's advantage is its score, standardised over the samples of its prompt. The outputs and
/// metrics are the same as those of `train.rloo`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainGrpo {
    /// The number of updates per rollout.
    #[schemars(range(min = 1))]
    grpo_epochs: usize,
    /// The clip range of a token's probability ratio. It has no effect on a rollout's first update.
    #[schemars(range(min = 0))]
    clip: f64,
    /// Whether the loss weights all `tokens` equally, as in TRL, or all `completions`, as in the
    /// GRPO paper.
    average: LossAveraging,
}

impl Default for TrainGrpo {
    fn default() -> Self {
        Self { grpo_epochs: 1, clip: 0.2, average: LossAveraging::Tokens }
    }
}

impl RlTrainer for TrainGrpo {
    const NAME: &str = "train.grpo";
    const DEFAULT_KL: f64 = 0.04;
    const DEFAULT_TEMPERATURE: f64 = 1.0;
    const DEFAULT_MAX_NEW_TOKENS: usize = 256;
    const DEFAULT_MAX_GRAD_NORM: f64 = 1.0;
    const MIN_SAMPLES: usize = 2;

    fn algorithm(&self, _: &Job, _: &Model) -> Result<Box<dyn RlAlgorithm>> {
        let Self { grpo_epochs: epochs, clip, average } = *self;
        Ok(Box::new(grpo::GrpoAlgorithm { epochs, clip, average }))
    }
}
