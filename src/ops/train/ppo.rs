//! `train.ppo` runs PPO. The parameters that it shares with other trainers are in `rl_trainer.rs`.

use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::head::ScalarHead;
use crate::train::rl::{RlAlgorithm, paper, ppo};

/// These are the sizes of the value head's hidden layers.
const VALUE_HEAD_SIZES: [usize; 2] = [256, 64];

/// Runs proximal policy optimisation (PPO), with a value head, GAE and clipping.
///
/// Its outputs and metrics are the same as those of `train.rloo`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TrainPpo {
    /// The loss. `paper` is the reflection paper's weighted likelihood, which has no probability
    /// ratio, clipping or value head.
    objective: PpoObjective,
    /// The number of passes over each rollout.
    #[schemars(range(min = 1))]
    ppo_epochs: usize,
    /// The number of minibatches, and so of updates, per pass.
    #[schemars(range(min = 1))]
    minibatches: usize,
    /// The discount factor per token.
    #[schemars(range(min = 0, max = 1))]
    gamma: f64,
    /// GAE's λ. At 1, the advantage is the return minus the value.
    #[schemars(range(min = 0, max = 1))]
    gae_lambda: f64,
    /// The clip range of the probability ratio.
    #[schemars(range(min = 0))]
    clip: f64,
    /// The clip range of a value's change within one rollout.
    #[schemars(range(min = 0))]
    value_clip: f64,
    /// The value loss coefficient. The value head shares no weights with the policy, so
    /// `value_lr` matters more.
    #[schemars(range(min = 0))]
    value_weight: f64,
    /// The value head's own learning rate, which is constant.
    #[schemars(range(min = 0))]
    value_lr: f64,
}

/// The loss that `train.ppo` minimises.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum PpoObjective {
    Ppo,
    Paper,
}

impl Default for TrainPpo {
    fn default() -> Self {
        Self {
            objective: PpoObjective::Ppo,
            ppo_epochs: 4,
            minibatches: 1,
            gamma: 1.0,
            gae_lambda: 0.95,
            clip: 0.2,
            value_clip: 0.2,
            value_weight: 0.1,
            value_lr: 1e-3,
        }
    }
}

impl RlTrainer for TrainPpo {
    const NAME: &str = "train.ppo";
    const DEFAULT_KL: f64 = 0.2;
    const DEFAULT_TEMPERATURE: f64 = 0.7;
    const DEFAULT_MAX_NEW_TOKENS: usize = 100;
    const DEFAULT_MAX_GRAD_NORM: f64 = 0.5;
    const MIN_SAMPLES: usize = 1;

    fn algorithm(&self, job: &Job, model: &Model) -> Result<Box<dyn RlAlgorithm>> {
        if self.objective == PpoObjective::Paper {
            return Ok(Box::new(paper::WeightedLikelihood { epochs: self.ppo_epochs }));
        }
        let critic =
            ScalarHead::new(model.config.hidden_size, &VALUE_HEAD_SIZES, job.seed("critic")?)?;
        Ok(Box::new(ppo::PpoAlgorithm {
            critic,
            epochs: self.ppo_epochs,
            minibatches: self.minibatches,
            gamma: self.gamma,
            lambda: self.gae_lambda,
            clip: self.clip,
            value_clip: self.value_clip,
            value_weight: self.value_weight,
            value_lr: self.value_lr,
        }))
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.objective == PpoObjective::Paper {
            let unused = [
                "minibatches",
                "gamma",
                "gae_lambda",
                "clip",
                "value_clip",
                "value_weight",
                "value_lr",
            ];
            checker.warn_unused(&unused, "with `objective: paper`");
        }
    }

    fn uses_gold_answers(&self) -> bool {
        self.objective == PpoObjective::Paper
    }
}
