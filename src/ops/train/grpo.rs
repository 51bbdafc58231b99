use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::rl::RlAlgorithm;
use crate::train::rl::grpo::{self, Average};

/// Group relative policy optimisation: each sample's score is standardised among those of its prompt.
///
/// Its outputs and metrics are those of `train.rloo`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Grpo {
    /// Updates on each rollout.
    #[schemars(range(min = 1))]
    grpo_epochs: usize,
    /// How far a token's ratio may move from 1. It matters from the second update on.
    #[schemars(range(min = 0))]
    clip: f64,
    /// What counts equally in the loss: `tokens`, as in TRL, or `completions`, as in GRPO's paper.
    average: Average,
}

impl Default for Grpo {
    fn default() -> Self {
        Self { grpo_epochs: 1, clip: 0.2, average: Average::Tokens }
    }
}

impl RlTrainer for Grpo {
    const NAME: &str = "train.grpo";
    const KL: f64 = 0.04;
    const TEMPERATURE: f64 = 1.0;
    const MAX_NEW_TOKENS: usize = 256;
    const MAX_GRAD_NORM: f64 = 1.0;
    const LEAST_SAMPLES: usize = 2;

    fn algorithm(&self, _: &Job, _: &Model) -> Result<Box<dyn RlAlgorithm>> {
        let Self { grpo_epochs: epochs, clip, average } = *self;
        Ok(Box::new(grpo::Grpo { epochs, clip, average }))
    }
}
