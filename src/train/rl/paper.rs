//! The loss that the reflection paper calls PPO: each sample's likelihood loss, weighted by
//! 1/(1 + max(0, reward)), plus the exact KL divergence from the reference. It has no ratio, clip or
//! critic. Gold answers join the samples with a reward of 1.

use anyhow::Result;
use candle_core::{D, Device, Tensor};

use super::arithmetic::paper_weight;
use super::{Algorithm, Figures, Rollout, Settings};
use crate::model::network::Loss;
use crate::model::pack::Target;
use crate::model::score::Keep;
use crate::train::learner::Learner;

pub struct Paper {
    pub epochs: usize,
}

impl Algorithm for Paper {
    fn needs(&self, _: &Settings) -> Option<Keep> {
        Some(Keep::States)
    }

    fn optimise(&mut self, learner: &mut Learner, rollout: &Rollout) -> Result<Figures> {
        let Rollout { episodes, tasks, reference, settings, .. } = *rollout;
        let (temperature, width) = (settings.sampling.temperature, learner.model.config.hidden);
        let gold = Vec::from_iter(
            episodes
                .iter()
                .step_by(settings.samples)
                .filter_map(|episode| tasks[episode.task].gold.as_ref()),
        );
        let gold_scores = learner.score_as(reference, &gold, temperature as f32, Keep::States)?;
        let sequences =
            Vec::from_iter(episodes.iter().map(|episode| &episode.sequence).chain(gold));
        let references =
            Vec::from_iter(episodes.iter().map(|episode| &episode.reference).chain(&gold_scores));
        let weight = |sequence: usize| {
            paper_weight(episodes.get(sequence).map_or(1.0, |episode| episode.score))
        };
        let count = sequences.len() as f64;

        let mut figures = Figures::new();
        for _ in 0..self.epochs {
            let divergence = |targets: &[Target], probabilities: &Tensor| {
                let states = targets.iter().flat_map(|target| {
                    &references[target.sequence].states[target.index * width..][..width]
                });
                let states =
                    Tensor::from_iter(states.copied(), &Device::Cpu)?.reshape(((), width))?;
                let logits = (learner.output_layer_of(reference).logits(&states)? / temperature)?;
                Ok((kl_gradient(probabilities, &logits)? * (settings.kl / temperature / count))?)
            };
            let loss = Loss {
                temperature: temperature as f32,
                slope: &|target, _| (-weight(target.sequence) / count) as f32,
                whole: Some(&divergence),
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
