//! GRPO (group relative policy optimisation): PPO's clipped ratio on each token, with the group's
//! scores in place of a critic. The KL penalty is part of the loss, and not of the reward.
//!
//! ```text
//! advantage  = (score - mean(group)) / std(group)   for each episode
//! ratio      = π / π_old                            for each token
//! token_loss = policy_loss(log ratio, advantage) + kl_coef * ratio * kl_k3(log π - log π_ref)
//! loss       = sum(token_weight * token_loss)       over all tokens
//! ```

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::advantages::group_relative;
use super::{Episode, RlAlgorithm, RlSettings, Rollout, mean_metrics};
use crate::model::network::LossGrad;
use crate::model::pack::TokenSequence;
use crate::model::score::WantedScores;
use crate::statistics::mean;
use crate::train::StepMetrics;
use crate::train::losses::{LossTerm, kl_k3, policy_loss};
use crate::train::trainable_model::{BackwardOutput, TrainableModel};

/// What counts equally in the loss: every token, as in TRL, or every completion, as in GRPO's paper.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LossAveraging {
    Tokens,
    Completions,
}

/// The GRPO algorithm, with its hyperparameters.
pub struct GrpoAlgorithm {
    /// The number of updates on each rollout.
    pub epochs: usize,
    /// How far a token's ratio may move from 1.
    pub clip: f64,
    pub average: LossAveraging,
}

/// An episode, with the constants in its tokens' losses.
struct WeightedEpisode<'a> {
    episode: &'a Episode,
    advantage: f64,
    /// The weight of each of its tokens in the loss. Over a whole rollout these sum to 1.
    token_weight: f64,
}

/// Returns each episode's advantage.
pub fn advantages(episodes: &[Episode], settings: &RlSettings) -> Vec<f64> {
    let scores: Vec<f64> = episodes.iter().map(|episode| episode.score).collect();
    scores.chunks(settings.group_size).flat_map(group_relative).collect()
}

impl RlAlgorithm for GrpoAlgorithm {
    fn reference_output(&self, settings: &RlSettings) -> Option<WantedScores> {
        (settings.kl_coef > 0.0).then_some(WantedScores::LogProbs)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, settings, .. } = *rollout;

        // Weigh the episodes. One with no advantage and no KL penalty has no gradient, and is skipped.
        let total_tokens: usize =
            episodes.iter().map(|episode| episode.sequence.targets.len()).sum();
        let mut trained = vec![];
        for (episode, advantage) in episodes.iter().zip(advantages(episodes, settings)) {
            if advantage != 0.0 || settings.kl_coef > 0.0 {
                let divisor = match self.average {
                    LossAveraging::Tokens => total_tokens,
                    LossAveraging::Completions => episodes.len() * episode.sequence.targets.len(),
                };
                let token_weight = (divisor as f64).recip();
                trained.push(WeightedEpisode { episode, advantage, token_weight });
            }
        }
        let mut metrics =
            StepMetrics::from([("trained_share", trained.len() as f64 / episodes.len() as f64)]);
        if trained.is_empty() {
            return Ok(metrics);
        }

        // Update on all of them together, once for each epoch.
        let mut updates = vec![];
        for _ in 0..self.epochs {
            updates.push(self.update(learner, &trained, rollout)?);
        }
        metrics.extend(mean_metrics(&updates));
        Ok(metrics)
    }
}

impl GrpoAlgorithm {
    /// Takes one optimiser step on `episodes`, and returns its metrics.
    fn update(
        &self,
        learner: &mut TrainableModel,
        episodes: &[WeightedEpisode],
        rollout: &Rollout,
    ) -> Result<StepMetrics> {
        let kl_coef = rollout.settings.kl_coef;
        let loss_grad = LossGrad {
            temperature: rollout.settings.sampling.temperature as f32,
            log_prob_grad: &|target, log_prob| {
                let episode = &episodes[target.sequence];
                self.token_loss(episode, target.index, log_prob, kl_coef).grad as f32
            },
            logits_grad: None,
        };
        let sequences: Vec<&TokenSequence> =
            episodes.iter().map(|weighted| &weighted.episode.sequence).collect();
        let BackwardOutput { log_probs, grads } =
            learner.forward_backward(&sequences, None, loss_grad)?;
        let grad_norm = learner.optimiser_step(grads, rollout.lr, None)?;

        let mut terms = vec![];
        for (episode, log_probs) in episodes.iter().zip(&log_probs) {
            for (token, &log_prob) in log_probs.iter().enumerate() {
                terms.push(self.token_loss(episode, token, log_prob, kl_coef));
            }
        }
        Ok(StepMetrics::from([
            ("loss", terms.iter().map(|term| term.loss).sum()),
            ("clip_fraction", mean(terms.iter().map(|term| term.is_clipped.into()))),
            ("grad_norm", grad_norm),
        ]))
    }

    /// Returns one token's weighted loss, and its derivative with respect to `log_prob`, or log π.
    fn token_loss(
        &self,
        weighted: &WeightedEpisode,
        token: usize,
        log_prob: f32,
        kl_coef: f64,
    ) -> LossTerm {
        let WeightedEpisode { episode, advantage, token_weight } = *weighted;
        let log_ratio = f64::from(log_prob - episode.old_log_prob(token));
        let policy = policy_loss(log_ratio, advantage, self.clip);
        let ref_log_ratio = match episode.reference.log_probs.get(token) {
            Some(ref_log_prob) if kl_coef > 0.0 => f64::from(log_prob - ref_log_prob),
            _ => 0.0,
        };
        let kl = kl_k3(ref_log_ratio);
        // As in TRL, k3 is multiplied by the ratio, which makes its gradient that of the divergence
        // itself. The ratio is its own derivative, so the product rule adds `kl.loss` to the gradient.
        let kl_weight = kl_coef * log_ratio.exp();
        LossTerm {
            loss: token_weight * (policy.loss + kl_weight * kl.loss),
            grad: token_weight * (policy.grad + kl_weight * (kl.grad + kl.loss)),
            is_clipped: policy.is_clipped,
        }
    }
}
