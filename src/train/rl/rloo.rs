//! RLOO: REINFORCE with a leave-one-out baseline. A whole completion is one action.
//!
//! ```text
//! reward    = score - kl_coef * (log π_old - log π_ref)      for each episode
//! advantage = reward - the mean reward of the rest of its group
//! loss      = mean(-advantage * π / π_old)                   over all episodes
//! ```
//!
//! Each rollout gives one update, so the ratio π / π_old is 1 and is never clipped. As in TRL, an
//! episode with no score has an advantage of 0, and still counts in the loss's divisor.

use anyhow::Result;

use super::advantages::{among_scored, leave_one_out};
use super::{Episode, RlAlgorithm, RlSettings, Rollout};
use crate::model::network::LossGrad;
use crate::model::pack::TokenSequence;
use crate::model::score::WantedScores;
use crate::statistics::mean;
use crate::train::StepMetrics;
use crate::train::losses::policy_loss;
use crate::train::trainable_model::{BackwardOutput, TrainableModel, sum_log_probs};

/// The RLOO algorithm, which has no hyperparameters of its own.
pub struct RlooAlgorithm;

/// Returns each episode's advantage, if it has one.
pub fn advantages(episodes: &[Episode], settings: &RlSettings) -> Vec<Option<f64>> {
    let rewards: Vec<Option<f64>> = episodes
        .iter()
        .map(|episode| Some(episode.score? - settings.kl_coef * episode.sequence_kl()))
        .collect();
    rewards
        .chunks(settings.group_size)
        .flat_map(|group| among_scored(group, leave_one_out))
        .collect()
}

impl RlAlgorithm for RlooAlgorithm {
    fn reference_output(&self, settings: &RlSettings) -> Option<WantedScores> {
        (settings.kl_coef > 0.0).then_some(WantedScores::LogProbs)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, settings, lr, .. } = *rollout;
        let num_episodes = episodes.len() as f64;

        // Compute each episode's gradient. One with no advantage has none, and is skipped.
        let mut trained: Vec<&Episode> = vec![];
        let mut sequence_grads = vec![];
        for (episode, advantage) in episodes.iter().zip(advantages(episodes, settings)) {
            if let Some(advantage) = advantage
                && advantage != 0.0
            {
                trained.push(episode);
                sequence_grads.push(policy_loss(0.0, advantage, 0.0).grad / num_episodes);
            }
        }
        let mut metrics =
            StepMetrics::from([("trained_share", trained.len() as f64 / num_episodes)]);
        if trained.is_empty() {
            return Ok(metrics);
        }

        // Backpropagate. Every token of a completion has the completion's gradient.
        let loss_grad = LossGrad {
            temperature: settings.sampling.temperature as f32,
            log_prob_grad: &|target, _| sequence_grads[target.sequence] as f32,
            logits_grad: None,
        };
        let sequences: Vec<&TokenSequence> =
            trained.iter().map(|episode| &episode.sequence).collect();
        let BackwardOutput { log_probs, grads } =
            learner.forward_backward(&sequences, None, loss_grad)?;

        // Log the ratio, which shows whether sampling and training agree, and take the step.
        let ratios = trained.iter().zip(&log_probs).map(|(episode, log_probs)| {
            let token_stats = &episode.completion.token_stats;
            let old_log_prob: f64 = token_stats.iter().map(|stats| f64::from(stats.log_prob)).sum();
            (sum_log_probs(log_probs) - old_log_prob).exp()
        });
        metrics.insert("ratio", mean(ratios));
        metrics.insert("grad_norm", learner.optimiser_step(grads, lr, None)?);
        Ok(metrics)
    }
}
