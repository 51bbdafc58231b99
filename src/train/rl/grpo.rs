//! Group relative policy optimisation: PPO's clipped ratio on each token, with the group's rewards in
//! place of a critic. The KL penalty is part of the loss, and not of the reward.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::arithmetic::{LossTerm, group_relative, k3, policy_loss};
use super::{Episode, RlAlgorithm, RlSettings, Rollout, StepMetrics, averaged};
use crate::model::network::LossGrad;
use crate::model::score::ScoreOutput;
use crate::statistics::mean;
use crate::train::learner::TrainableModel;

#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Average {
    Tokens,
    Completions,
}

pub struct Grpo {
    pub epochs: usize,
    pub clip: f64,
    pub average: Average,
}

struct Weighed<'a> {
    episode: &'a Episode,
    advantage: f64,
    /// The share of the loss that each of its tokens has.
    weight: f64,
}

pub fn advantages(episodes: &[Episode], settings: &RlSettings) -> Vec<f64> {
    let scores = Vec::from_iter(episodes.iter().map(|episode| episode.score));
    scores.chunks(settings.samples).flat_map(group_relative).collect()
}

impl RlAlgorithm for Grpo {
    fn needs(&self, settings: &RlSettings) -> Option<ScoreOutput> {
        (settings.kl > 0.0).then_some(ScoreOutput::LogProbs)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, settings, .. } = *rollout;
        let length = |episode: &Episode| episode.sequence.targets.len();
        let all_tokens: usize = episodes.iter().map(length).sum();
        let weighed =
            episodes.iter().zip(advantages(episodes, settings)).map(|(episode, advantage)| {
                let shares = match self.average {
                    Average::Tokens => all_tokens,
                    Average::Completions => episodes.len() * length(episode),
                };
                Weighed { episode, advantage, weight: (shares as f64).recip() }
            });
        let useful =
            Vec::from_iter(weighed.filter(|one| one.advantage != 0.0 || settings.kl > 0.0));
        let mut figures =
            StepMetrics::from([("trained_share", useful.len() as f64 / episodes.len() as f64)]);
        if !useful.is_empty() {
            let updates = (0..self.epochs).map(|_| self.update(learner, &useful, rollout));
            figures.extend(averaged(&updates.collect::<Result<Vec<_>>>()?));
        }
        Ok(figures)
    }
}

impl Grpo {
    fn update(
        &self,
        learner: &mut TrainableModel,
        useful: &[Weighed],
        rollout: &Rollout,
    ) -> Result<StepMetrics> {
        let kl_weight = rollout.settings.kl;
        let term = |sequence: usize, index: usize, log_prob: f32| {
            let Weighed { episode, advantage, weight } = useful[sequence];
            let moved = log_prob - episode.completion.token_stats[index].log_prob;
            let policy = policy_loss(moved.into(), advantage, self.clip);
            let reference = episode.reference.log_probs.get(index).filter(|_| kl_weight > 0.0);
            let kl = k3(reference.map_or(0.0, |reference| (log_prob - reference).into()));
            // Times the ratio, as in TRL, its gradient is that of the divergence itself.
            let penalty = kl_weight * f64::from(moved).exp();
            LossTerm {
                loss: weight * (policy.loss + penalty * kl.loss),
                grad: weight * (policy.grad + penalty * (kl.grad + kl.loss)),
                ..policy
            }
        };
        let loss = LossGrad {
            temperature: rollout.settings.sampling.temperature as f32,
            log_prob_grad: &|target, log_prob| {
                term(target.sequence, target.index, log_prob).grad as f32
            },
            logits_grad: None,
        };
        let sequences = Vec::from_iter(useful.iter().map(|one| &one.episode.sequence));
        let (log_probs, gradients) = learner.gradients(&sequences, None, loss)?;
        let terms = Vec::from_iter(log_probs.iter().enumerate().flat_map(|(sequence, own)| {
            own.iter().enumerate().map(move |(index, &log_prob)| term(sequence, index, log_prob))
        }));
        Ok(StepMetrics::from([
            ("loss", terms.iter().map(|term| term.loss).sum()),
            ("clip_fraction", mean(terms.iter().map(|term| term.is_clipped.into()))),
            ("grad_norm", learner.update(gradients, rollout.lr, None)?),
        ]))
    }
}
