use crate::model::Model;
use crate::ops::prelude::*;
use crate::ops::train::rl_trainer::RlTrainer;
use crate::train::rl::{RlAlgorithm, rloo};

/// Reinforcement learning with a leave-one-out baseline.
///
/// `log` has a row for each step, and `rollouts` the samples of each step's first prompt. The metrics
/// `first_reward` and `reward` are means over the first and the last tenth of the steps.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
pub struct Rloo {}

impl RlTrainer for Rloo {
    const NAME: &str = "train.rloo";
    const KL: f64 = 0.01;
    const TEMPERATURE: f64 = 0.8;
    const MAX_NEW_TOKENS: usize = 256;
    const MAX_GRAD_NORM: f64 = 1.0;
    const LEAST_SAMPLES: usize = 2;

    fn algorithm(&self, _: &Job, _: &Model) -> Result<Box<dyn RlAlgorithm>> {
        Ok(Box::new(rloo::Rloo))
    }
}
