//! Direct preference optimisation. Sequences come in pairs, the chosen one first. Dropout is off.

use anyhow::Result;

use super::StepMetrics;
use super::epochs::{Objective, StepOutput};
use super::learner::{ReferenceModel, TrainableModel, sum_log_probs};
use super::rl::arithmetic::preference_loss;
use crate::model::network::{Dropout, LossGrad};
use crate::model::pack::Sequence;
use crate::model::score::{ScoreOutput, score};
use crate::statistics::mean;

pub struct Dpo {
    pub beta: f64,
    pub reference: ReferenceModel,
}

impl Dpo {
    /// For each pair, β × (log π − log π_ref) of the chosen and of the rejected.
    fn rewards(&self, learner: &mut TrainableModel, pairs: &[&Sequence]) -> Result<Vec<[f64; 2]>> {
        let then = learner.score_as(&self.reference, pairs, 1.0, ScoreOutput::LogProbs)?;
        let now = score(&*learner.model.network, pairs, 1.0, ScoreOutput::LogProbs)?;
        let rewards = now.iter().zip(then).map(|(now, then)| {
            self.beta * (sum_log_probs(&now.log_probs) - sum_log_probs(&then.log_probs))
        });
        Ok(Vec::from_iter(rewards).as_chunks().0.to_vec())
    }
}

impl Objective for Dpo {
    fn loss(&self, learner: &mut TrainableModel, pairs: &[&Sequence]) -> Result<f64> {
        let rewards = self.rewards(learner, pairs)?.into_iter();
        Ok(mean(rewards.map(|[chosen, rejected]| preference_loss(chosen - rejected).loss)))
    }

    /// A token's slope depends on its whole pair, so the pairs are scored before the backward pass.
    fn gradients(
        &self,
        learner: &mut TrainableModel,
        pairs: &[&Sequence],
        _: Option<Dropout>,
    ) -> Result<StepOutput> {
        let rewards = self.rewards(learner, pairs)?;
        let margins = Vec::from_iter(rewards.iter().map(|[chosen, rejected]| chosen - rejected));
        let slopes = Vec::from_iter(margins.iter().flat_map(|&margin| {
            let slope = self.beta * preference_loss(margin).grad / margins.len() as f64;
            [slope as f32, -slope as f32]
        }));
        let loss = LossGrad {
            temperature: 1.0,
            log_prob_grad: &|target, _| slopes[target.sequence],
            logits_grad: None,
        };
        Ok(StepOutput {
            loss: mean(margins.iter().map(|&margin| preference_loss(margin).loss)),
            gradients: learner.gradients(pairs, None, loss)?.1,
            metrics: StepMetrics::from([
                ("accuracy", mean(margins.iter().map(|&margin| f64::from(margin > 0.0)))),
                ("chosen_reward", mean(rewards.iter().map(|pair| pair[0]))),
                ("rejected_reward", mean(rewards.iter().map(|pair| pair[1]))),
            ]),
        })
    }
}
