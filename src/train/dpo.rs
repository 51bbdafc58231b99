//! Direct preference optimisation. Examples come in pairs, the chosen one first. Dropout is off.
//!
//! ```text
//! reward = beta * (log π(completion) - log π_ref(completion))   for each example
//! margin = reward(chosen) - reward(rejected)                    for each pair
//! loss   = mean(-log sigmoid(margin))                           over the pairs
//! ```

use anyhow::Result;

use super::StepMetrics;
use super::epochs::{Objective, StepOutput};
use super::losses::preference_loss;
use super::trainable_model::{ReferenceModel, TrainableModel, sum_log_probs};
use crate::model::network::{LoraDropout, LossGrad};
use crate::model::pack::{TokenSequence, examples};
use crate::model::score::{WantedScores, score};
use crate::statistics::mean;

/// The DPO objective, against a frozen reference policy.
pub struct Dpo {
    /// The higher this is, the nearer the policy stays to the reference.
    pub beta: f64,
    pub reference: ReferenceModel,
}

/// The implicit rewards of one pair's two completions.
struct PairRewards {
    chosen: f64,
    rejected: f64,
}

impl PairRewards {
    fn margin(&self) -> f64 {
        self.chosen - self.rejected
    }
}

impl Dpo {
    fn pair_rewards(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&TokenSequence],
    ) -> Result<Vec<PairRewards>> {
        let reference =
            learner.score_reference(&self.reference, sequences, 1.0, WantedScores::LogProbs)?;
        let policy = score(&*learner.model.network, sequences, 1.0, WantedScores::LogProbs)?;
        let mut log_ratios = policy.iter().zip(&reference).map(|(policy, reference)| {
            sum_log_probs(&policy.log_probs) - sum_log_probs(&reference.log_probs)
        });
        let rewards: Vec<f64> = examples(sequences)
            .map(|example| self.beta * log_ratios.by_ref().take(example.len()).sum::<f64>())
            .collect();
        let (pairs, _) = rewards.as_chunks();
        Ok(pairs.iter().map(|&[chosen, rejected]| PairRewards { chosen, rejected }).collect())
    }
}

fn mean_loss(pairs: &[PairRewards]) -> f64 {
    mean(pairs.iter().map(|pair| preference_loss(pair.margin()).loss))
}

impl Objective for Dpo {
    fn loss(&self, learner: &mut TrainableModel, sequences: &[&TokenSequence]) -> Result<f64> {
        Ok(mean_loss(&self.pair_rewards(learner, sequences)?))
    }

    fn loss_and_grads(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&TokenSequence],
        _: Option<LoraDropout>,
    ) -> Result<StepOutput> {
        // A token's gradient depends on its whole pair, so all pairs are scored first.
        let pairs = self.pair_rewards(learner, sequences)?;
        let example_grads = pairs.iter().flat_map(|pair| {
            let chosen_grad = self.beta * preference_loss(pair.margin()).grad / pairs.len() as f64;
            [chosen_grad as f32, -chosen_grad as f32]
        });
        let sequence_grads: Vec<f32> = (example_grads.zip(examples(sequences)))
            .flat_map(|(grad, example)| std::iter::repeat_n(grad, example.len()))
            .collect();
        let loss_grad = LossGrad {
            temperature: 1.0,
            log_prob_grad: &|target, _| sequence_grads[target.sequence],
            logits_grad: None,
        };
        Ok(StepOutput {
            loss: mean_loss(&pairs),
            grads: learner.forward_backward(sequences, None, loss_grad)?.grads,
            metrics: StepMetrics::from([
                ("accuracy", mean(pairs.iter().map(|pair| f64::from(pair.margin() > 0.0)))),
                ("chosen_reward", mean(pairs.iter().map(|pair| pair.chosen))),
                ("rejected_reward", mean(pairs.iter().map(|pair| pair.rejected))),
            ]),
        })
    }
}
