use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::head::ScalarHead;
use crate::train::rl::{RlAlgorithm, paper, ppo};

const CRITIC_WIDTHS: [usize; 2] = [256, 64];

/// Proximal policy optimisation, with a value head, GAE and clipping.
///
/// Its outputs and metrics are those of `train.rloo`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Ppo {
    /// `paper` is the reflection paper's weighted likelihood, which has no ratio, clip or critic.
    objective: Objective,
    /// Passes over each rollout.
    #[schemars(range(min = 1))]
    ppo_epochs: usize,
    /// Updates in each pass.
    #[schemars(range(min = 1))]
    minibatches: usize,
    /// The discount for each token.
    #[schemars(range(min = 0, max = 1))]
    gamma: f64,
    /// GAE's λ. At 1 the advantage is the return less the value.
    #[schemars(range(min = 0, max = 1))]
    gae_lambda: f64,
    /// How far the ratio may move from 1.
    #[schemars(range(min = 0))]
    clip: f64,
    /// How far a value may move within one rollout.
    #[schemars(range(min = 0))]
    value_clip: f64,
    /// The weight of the value loss. The value head shares no weights with the policy, so `value_lr` matters more.
    #[schemars(range(min = 0))]
    value_weight: f64,
    /// The value head's own learning rate, which is constant.
    #[schemars(range(min = 0))]
    value_lr: f64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Objective {
    Ppo,
    Paper,
}

impl Default for Ppo {
    fn default() -> Self {
        Self {
            objective: Objective::Ppo,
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

impl RlTrainer for Ppo {
    const NAME: &str = "train.ppo";
    const KL: f64 = 0.2;
    const TEMPERATURE: f64 = 0.7;
    const MAX_NEW_TOKENS: usize = 100;
    const MAX_GRAD_NORM: f64 = 0.5;
    const LEAST_SAMPLES: usize = 1;

    fn algorithm(&self, job: &Job, model: &Model) -> Result<Box<dyn RlAlgorithm>> {
        let Self {
            objective,
            ppo_epochs: epochs,
            minibatches,
            gamma,
            gae_lambda: lambda,
            clip,
            value_clip,
            value_weight,
            value_lr,
        } = *self;
        if objective == Objective::Paper {
            return Ok(Box::new(paper::Paper { epochs }));
        }
        let critic =
            ScalarHead::new(model.config.hidden_size, &CRITIC_WIDTHS, job.seed("critic")?)?;
        Ok(Box::new(ppo::Ppo {
            critic,
            epochs,
            minibatches,
            gamma,
            lambda,
            clip,
            value_clip,
            value_weight,
            value_lr,
        }))
    }

    fn uses_gold(&self) -> bool {
        self.objective == Objective::Paper
    }
}
