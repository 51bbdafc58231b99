//! The loss that the reflection paper calls PPO: each sample's likelihood loss, weighted by
//! 1/(1 + max(0, reward)), plus the exact KL divergence from the reference. It has no ratio, clip or
//! critic. Gold answers join the samples with a reward of 1.

use anyhow::Result;
use candle_core::{D, Device, Tensor};

use super::arithmetic::paper_weight;
use super::{RlAlgorithm, RlSettings, Rollout, StepMetrics};
use crate::model::network::LossGrad;
use crate::model::pack::TargetToken;
use crate::model::score::ScoreOutput;
use crate::train::learner::TrainableModel;

pub struct Paper {
    pub epochs: usize,
}

impl RlAlgorithm for Paper {
    fn needs(&self, _: &RlSettings) -> Option<ScoreOutput> {
        Some(ScoreOutput::HiddenStates)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, prompts: tasks, reference, settings, .. } = *rollout;
        let (temperature, width) =
            (settings.sampling.temperature, learner.model.config.hidden_size);
        let gold = Vec::from_iter(
            episodes
                .iter()
                .step_by(settings.samples)
                .filter_map(|episode| tasks[episode.prompt_index].gold.as_ref()),
        );
        let gold_scores =
            learner.score_as(reference, &gold, temperature as f32, ScoreOutput::HiddenStates)?;
        let sequences =
            Vec::from_iter(episodes.iter().map(|episode| &episode.sequence).chain(gold));
        let references =
            Vec::from_iter(episodes.iter().map(|episode| &episode.reference).chain(&gold_scores));
        let weight = |sequence: usize| {
            paper_weight(episodes.get(sequence).map_or(1.0, |episode| episode.score))
        };
        let count = sequences.len() as f64;

        let mut figures = StepMetrics::new();
        for _ in 0..self.epochs {
            let divergence = |targets: &[TargetToken], probabilities: &Tensor| {
                let states = targets.iter().flat_map(|target| {
                    &references[target.sequence].hidden_states[target.index * width..][..width]
                });
                let states =
                    Tensor::from_iter(states.copied(), &Device::Cpu)?.reshape(((), width))?;
                let logits = (learner.output_layer_of(reference).logits(&states)? / temperature)?;
                Ok((kl_gradient(probabilities, &logits)? * (settings.kl / temperature / count))?)
            };
            let loss = LossGrad {
                temperature: temperature as f32,
                log_prob_grad: &|target, _| (-weight(target.sequence) / count) as f32,
                logits_grad: Some(&divergence),
            };
            let (_, gradients) = learner.gradients(&sequences, None, loss)?;
            figures.insert("grad_norm", learner.update(gradients, rollout.lr, None)?);
        }
        Ok(figures)
    }
}

/// The gradient of KL(p ‖ q) by the logits of p, row by row. The normaliser of q cancels.
pub fn kl_gradient(p: &Tensor, q_logits: &Tensor) -> Result<Tensor> {
    let gap = ((p + 1e-30)?.log()? - q_logits)?;
    Ok((p * gap.broadcast_sub(&(p * &gap)?.sum_keepdim(D::Minus1)?)?)?)
}
