//! `train.grpo` runs GRPO. Most of its parameters are in `rl_trainer.rs`.

use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::rl::RlAlgorithm;
use crate::train::rl::grpo::{self, LossAveraging, RewardScaling};

/// Runs group relative policy optimisation (GRPO).
///
/// A sample's advantage is its score, standardised over the samples of its prompt. The outputs and
/// metrics are the same as those of `train.rloo`. For Dr. GRPO's loss, set `average: constant` and
/// `scale_rewards: none`. For DAPO's, set `clip_high: 0.28`, `mask_truncated: true` and several
/// `grpo_epochs`. Both use `kl: 0`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainGrpo {
    /// The number of updates per rollout.
    #[schemars(range(min = 1))]
    grpo_epochs: usize,
    /// The clip range of a token's probability ratio. It has no effect on a rollout's first update.
    #[schemars(range(min = 0))]
    clip: f64,
    /// How far the ratio may rise above 1. Defaults to `clip`.
    #[schemars(range(min = 0))]
    clip_high: Option<f64>,
    /// Whether the loss weights all `tokens` equally, as in TRL, or all `completions`, as in the
    /// GRPO paper. `constant` divides by `max_new_tokens` for each completion, as in Dr. GRPO.
    average: LossAveraging,
    /// Whether advantages are divided by the standard deviation of the scores of their `group`, of the
    /// whole `batch`, or by `none`.
    scale_rewards: RewardScaling,
    /// Whether completions that are cut off are left out of the loss. Their scores stay in the baseline.
    mask_truncated: bool,
}

impl Default for TrainGrpo {
    fn default() -> Self {
        Self {
            grpo_epochs: 1,
            clip: 0.2,
            clip_high: None,
            average: LossAveraging::Tokens,
            scale_rewards: RewardScaling::Group,
            mask_truncated: false,
        }
    }
}

impl RlTrainer for TrainGrpo {
    const NAME: &str = "train.grpo";
    const DEFAULT_KL: f64 = 0.04;
    const DEFAULT_TEMPERATURE: f64 = 1.0;
    const DEFAULT_MAX_NEW_TOKENS: usize = 256;
    const DEFAULT_MAX_GRAD_NORM: f64 = 1.0;
    const MIN_SAMPLES: usize = 2;

    fn check(&self, checker: &mut ParamChecker) {
        if self.grpo_epochs == 1 {
            checker.warn_unused(&["clip", "clip_high"], "unless `grpo_epochs` is 2 or more");
        }
    }

    fn algorithm(&self, _: &Job, _: &Model) -> Result<Box<dyn RlAlgorithm>> {
        Ok(Box::new(grpo::GrpoAlgorithm {
            epochs: self.grpo_epochs,
            clip_low: self.clip,
            clip_high: self.clip_high.unwrap_or(self.clip),
            average: self.average,
            scale_rewards: self.scale_rewards,
            mask_truncated: self.mask_truncated,
        }))
    }
}
