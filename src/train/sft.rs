//! Supervised fine-tuning: cross-entropy on the target tokens.
//!
//! ```text
//! loss = -sum(log π(token)) / num_targets     over all target tokens of the step's sequences
//! ```
//!
//! The mean is over the whole step, so how its sequences are divided into passes changes nothing.

use anyhow::Result;

use super::StepMetrics;
use super::epochs::{Objective, StepOutput};
use super::trainable_model::{BackwardOutput, TrainableModel, count_targets, sum_log_probs};
use crate::model::network::{LoraDropout, LossGrad};
use crate::model::pack::TokenSequence;
use crate::model::score::{WantedScores, score};

/// The objective of supervised fine-tuning.
pub struct Sft;

impl Objective for Sft {
    fn loss(&self, learner: &mut TrainableModel, sequences: &[&TokenSequence]) -> Result<f64> {
        let scores = score(&*learner.model.network, sequences, 1.0, WantedScores::LogProbs)?;
        let log_likelihood: f64 =
            scores.iter().map(|scores| sum_log_probs(&scores.log_probs)).sum();
        Ok(-log_likelihood / count_targets(sequences) as f64)
    }

    fn loss_and_grads(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&TokenSequence],
        dropout: Option<LoraDropout>,
    ) -> Result<StepOutput> {
        let token_grad = -1.0 / count_targets(sequences) as f64;
        let loss_grad = LossGrad {
            temperature: 1.0,
            log_prob_grad: &|_, _| token_grad as f32,
            logits_grad: None,
        };
        let BackwardOutput { log_probs, grads } =
            learner.forward_backward(sequences, dropout, loss_grad)?;
        let loss = token_grad * sum_log_probs(&log_probs.concat());
        Ok(StepOutput { loss, grads, metrics: StepMetrics::new() })
    }
}
