//! GRPO (group relative policy optimisation): PPO's clipped ratio on each token, with the group's
//! scores in place of a critic. The KL penalty is part of the loss, and not of the reward.
//!
//! ```text
//! advantage  = (score - mean(group)) / scale        for each episode
//! ratio      = π / π_old                            for each token
//! token_loss = policy_loss(log ratio, advantage) + kl_coef * ratio * kl_k3(log π - log π_ref)
//! loss       = sum(token_weight * token_loss)       over all tokens
//! ```
//!
//! An episode with no score has no loss, not even the KL penalty. As in TRL, it still counts in the
//! divisor of `token_weight`. A masked episode has no loss either, but its score is in the baseline.

use anyhow::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::advantages::{among_scored, group_relative, reward_scale};
use super::{Episode, RlAlgorithm, RlSettings, Rollout, mean_metrics};
use crate::model::network::LossGrad;
use crate::model::pack::TokenSequence;
use crate::model::score::WantedScores;
use crate::statistics::mean;
use crate::train::StepMetrics;
use crate::train::losses::{LossTerm, kl_k3, policy_loss};
use crate::train::trainable_model::{BackwardOutput, TrainableModel};

/// How the tokens' losses are averaged: over all tokens, as in DAPO; within each completion first, as
/// in GRPO's paper; or by a constant, the most tokens that a rollout can have, as in Dr. GRPO.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LossAveraging {
    Tokens,
    Completions,
    Constant,
}

/// Whose standard deviation divides an advantage: its group's, the whole rollout's, or none.
#[derive(Clone, Copy, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RewardScaling {
    Group,
    Batch,
    None,
}

/// The GRPO algorithm, with its hyperparameters.
pub struct GrpoAlgorithm {
    /// The number of updates on each rollout.
    pub epochs: usize,
    /// How far a token's ratio may fall below 1.
    pub clip_low: f64,
    /// How far a token's ratio may rise above 1.
    pub clip_high: f64,
    pub average: LossAveraging,
    pub scale_rewards: RewardScaling,
    /// Whether completions that were cut off are left out of the loss.
    pub mask_truncated: bool,
}

/// An episode, with the constants in its tokens' losses.
struct WeightedEpisode<'a> {
    episode: &'a Episode,
    advantage: f64,
    /// The weight of each of its tokens in the loss.
    token_weight: f64,
}

impl RlAlgorithm for GrpoAlgorithm {
    fn reference_output(&self, settings: &RlSettings) -> Option<WantedScores> {
        (settings.kl_coef > 0.0).then_some(WantedScores::LogProbs)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, settings, .. } = *rollout;

        let trained = self.weigh(episodes, settings);
        let mut metrics =
            StepMetrics::from([("trained_share", trained.len() as f64 / episodes.len() as f64)]);
        if self.mask_truncated {
            let masked = episodes.iter().map(|episode| self.is_masked(episode).into());
            metrics.insert("masked_share", mean(masked));
        }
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
    /// Returns each episode's advantage, if it has a score.
    pub fn advantages(&self, episodes: &[Episode], group_size: usize) -> Vec<Option<f64>> {
        let scores: Vec<Option<f64>> = episodes.iter().map(|episode| episode.score).collect();
        let batch: Vec<f64> = scores.iter().flatten().copied().collect();
        let batch_scale = reward_scale(&batch);
        let advantages_of = |group: &[f64]| {
            let scale = match self.scale_rewards {
                RewardScaling::Group => reward_scale(group),
                RewardScaling::Batch => batch_scale,
                RewardScaling::None => 1.0,
            };
            group_relative(group, scale)
        };
        scores.chunks(group_size).flat_map(|group| among_scored(group, advantages_of)).collect()
    }

    fn is_masked(&self, episode: &Episode) -> bool {
        self.mask_truncated && episode.completion.cut_off
    }

    /// Returns the episodes that have a gradient, each with its advantage and its tokens' weight.
    fn weigh<'a>(
        &self,
        episodes: &'a [Episode],
        settings: &RlSettings,
    ) -> Vec<WeightedEpisode<'a>> {
        let length = |episode: &Episode| episode.sequence.targets.len() as f64;
        let num_episodes = episodes.len() as f64;
        let unmasked_tokens: f64 =
            episodes.iter().filter(|episode| !self.is_masked(episode)).map(length).sum();
        let advantages = self.advantages(episodes, settings.group_size);
        let mut weighted = vec![];
        for (episode, advantage) in episodes.iter().zip(advantages) {
            let Some(advantage) = advantage else { continue };
            if self.is_masked(episode) || (advantage == 0.0 && settings.kl_coef == 0.0) {
                continue;
            }
            let divisor = match self.average {
                LossAveraging::Tokens => unmasked_tokens,
                LossAveraging::Completions => num_episodes * length(episode),
                LossAveraging::Constant => num_episodes * settings.max_new_tokens as f64,
            };
            weighted.push(WeightedEpisode { episode, advantage, token_weight: divisor.recip() });
        }
        weighted
    }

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
        // A positive advantage can only meet the upper bound, and a negative one the lower.
        let clip = if advantage > 0.0 { self.clip_high } else { self.clip_low };
        let policy = policy_loss(log_ratio, advantage, clip);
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::generate::{Completion, LogProbAndEntropy};
    use crate::model::tests::completion_sequence;
    use crate::train::rl::tests::{tiny_grpo, tiny_settings};

    /// Returns two groups of two episodes, of 1, 2, 3 and 4 tokens. The last is cut off.
    fn episodes() -> Vec<Episode> {
        let episode = |(length, score): (usize, f64)| Episode {
            prompt_index: 0,
            completion: Completion {
                token_stats: (0..length)
                    .map(|_| LogProbAndEntropy { log_prob: 0.0, entropy: 0.0 })
                    .collect(),
                cut_off: length == 4,
                ..Completion::default()
            },
            sequence: completion_sequence(&[1], &vec![2; length]),
            score: Some(score),
            parts: Default::default(),
            reference: Default::default(),
        };
        (1..).zip([0.0, 2.0, 0.0, 6.0]).map(episode).collect()
    }

    fn settings() -> RlSettings<'static> {
        RlSettings { group_size: 2, max_new_tokens: 4, ..tiny_settings(1, 0.0) }
    }

    fn rounded(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
        values.into_iter().map(|value| (value * 100.0).round() / 100.0).collect()
    }

    #[test]
    fn advantages_are_scaled_by_the_group_by_the_batch_or_not_at_all() {
        let advantages = |scale_rewards| {
            let grpo = GrpoAlgorithm { scale_rewards, ..tiny_grpo() };
            rounded(grpo.advantages(&episodes(), 2).into_iter().flatten())
        };
        assert_eq!(advantages(RewardScaling::Group), [-0.71, 0.71, -0.71, 0.71]);
        assert_eq!(advantages(RewardScaling::Batch), [-0.35, 0.35, -1.06, 1.06]);
        assert_eq!(advantages(RewardScaling::None), [-1.0, 1.0, -3.0, 3.0]);
    }

    #[test]
    fn a_masked_episode_is_in_the_baseline_but_not_among_the_tokens() {
        let episodes = episodes();
        let divisors = |average, mask_truncated| {
            let grpo = GrpoAlgorithm { average, mask_truncated, ..tiny_grpo() };
            let weighted = grpo.weigh(&episodes, &settings());
            assert!(weighted[2].advantage < -0.7);
            rounded(weighted.iter().map(|episode| episode.token_weight.recip()))
        };
        assert_eq!(divisors(LossAveraging::Tokens, false), [10.0; 4]);
        assert_eq!(divisors(LossAveraging::Tokens, true), [6.0; 3]);
        assert_eq!(divisors(LossAveraging::Completions, true), [4.0, 8.0, 12.0]);
        assert_eq!(divisors(LossAveraging::Constant, true), [16.0; 3]);
    }

    #[test]
    fn the_ratio_has_its_own_bound_on_each_side() {
        let grpo = GrpoAlgorithm { clip_high: 0.4, ..tiny_grpo() };
        let episode = &episodes()[0];
        let loss = |ratio: f32, advantage: f64| {
            let weighted = WeightedEpisode { episode, advantage, token_weight: 1.0 };
            grpo.token_loss(&weighted, 0, ratio.ln(), 0.0).loss
        };
        let losses = [loss(1.3, 1.0), loss(1.5, 1.0), loss(0.7, -1.0), loss(1.5, -1.0)];
        assert_eq!(rounded(losses), [-1.3, -1.4, 0.8, 1.5]);
    }
}
