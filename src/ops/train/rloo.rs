//! `train.rloo` runs REINFORCE Leave-One-Out. Its parameters are all in `rl_trainer.rs`.

use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::rl::{RlAlgorithm, rloo};

/// Runs reinforcement learning with a leave-one-out baseline (RLOO).
///
/// `log` has one row per step, and `rollouts` has the samples of each step's first prompt. The metrics
/// `first_reward` and `reward` are means over the first and the last 10% of the steps. Each part of the
/// reward adds a column to both tables, and the metrics `first_NAME` and `NAME`. Samples with no score
/// are not trained on, and are counted in `unscored`.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct TrainRloo {}

impl RlTrainer for TrainRloo {
    const NAME: &str = "train.rloo";
    const DEFAULT_KL: f64 = 0.01;
    const DEFAULT_TEMPERATURE: f64 = 0.8;
    const DEFAULT_MAX_NEW_TOKENS: usize = 256;
    const DEFAULT_MAX_GRAD_NORM: f64 = 1.0;
    const MIN_SAMPLES: usize = 2;

    fn algorithm(&self, _: &Job, _: &Model) -> Result<Box<dyn RlAlgorithm>> {
        Ok(Box::new(rloo::RlooAlgorithm))
    }
}
