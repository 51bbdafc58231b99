//! PPO (proximal policy optimisation): GAE, a clipped ratio and value, and several epochs of
//! minibatches on each rollout. Each token is one action.
//!
//! ```text
//! reward     = -kl_coef * (log π_old - log π_ref), plus the episode's score on its last token
//! advantage  = gae(rewards, old_values), whitened over the whole rollout
//! return     = old_value + the advantage before whitening
//! token_loss = policy_loss(log π - log π_old, advantage) + value_weight * value_loss(value, return)
//! loss       = mean(token_loss) over a minibatch's tokens
//! ```
//!
//! The critic reads the reference policy's hidden states, which the KL penalty has already paid for.
//! The value loss therefore never moves the policy.

use anyhow::Result;
use rand::seq::SliceRandom;

use super::advantages::{explained_variance, gae, token_rewards, whiten};
use super::{Episode, RlAlgorithm, RlSettings, Rollout, mean_metrics};
use crate::model::network::LossGrad;
use crate::model::pack::TokenSequence;
use crate::model::safetensors::Tensors;
use crate::model::score::WantedScores;
use crate::statistics::mean;
use crate::train::StepMetrics;
use crate::train::adamw::ParamGroup;
use crate::train::head::ScalarHead;
use crate::train::losses::{LossTerm, policy_loss, value_loss};
use crate::train::trainable_model::{TrainableModel, count_targets};

/// The PPO algorithm, with its critic and its hyperparameters.
pub struct PpoAlgorithm {
    pub critic: ScalarHead,
    /// The number of passes over each rollout.
    pub epochs: usize,
    /// The number of updates in each pass.
    pub minibatches: usize,
    /// The discount for each token.
    pub gamma: f64,
    /// GAE's λ.
    pub lambda: f64,
    /// How far a token's ratio may move from 1.
    pub clip: f64,
    /// How far a value may move within one rollout.
    pub value_clip: f64,
    /// The weight of the value loss.
    pub value_weight: f64,
    /// The critic's learning rate, which is constant.
    pub value_lr: f64,
}

/// An episode, with what was estimated for each of its tokens before any update on the rollout.
pub struct EpisodeEstimates<'a> {
    pub episode: &'a Episode,
    pub old_values: Vec<f64>,
    pub returns: Vec<f64>,
    pub advantages: Vec<f64>,
}

impl RlAlgorithm for PpoAlgorithm {
    fn reference_output(&self, _: &RlSettings) -> Option<WantedScores> {
        Some(WantedScores::HiddenStates)
    }

    fn extra_weights(&mut self) -> Option<&mut Tensors> {
        Some(&mut self.critic.weights)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let estimates = self.estimate_advantages(rollout.episodes, rollout.settings.kl_coef)?;

        let mut updates = vec![];
        for epoch in 0..self.epochs {
            let mut order: Vec<&EpisodeEstimates> = estimates.iter().collect();
            order.shuffle(&mut rollout.seed.derive("minibatches").at(epoch).rng());
            for minibatch in order.chunks(order.len().div_ceil(self.minibatches)) {
                updates.push(self.update(learner, minibatch, rollout)?);
            }
        }

        let mut metrics = mean_metrics(&updates);
        let old_values = concat(&estimates, |estimate| &estimate.old_values);
        let returns = concat(&estimates, |estimate| &estimate.returns);
        metrics.insert("explained_variance", explained_variance(&old_values, &returns));
        Ok(metrics)
    }
}

impl PpoAlgorithm {
    /// Runs the critic on each episode that has a score, and computes its tokens' returns and
    /// advantages.
    pub fn estimate_advantages<'a>(
        &self,
        episodes: &'a [Episode],
        kl_coef: f64,
    ) -> Result<Vec<EpisodeEstimates<'a>>> {
        let mut estimates = vec![];
        let mut all_advantages = vec![];
        for episode in episodes {
            let Some(score) = episode.score else { continue };
            let predictions = self.critic.predict(&episode.reference.hidden_states)?;
            let old_values: Vec<f64> = predictions.into_iter().map(f64::from).collect();
            let rewards = token_rewards(&episode.token_kl(), kl_coef, score);
            let advantages = gae(&rewards, &old_values, self.gamma, self.lambda);
            let returns = advantages
                .iter()
                .zip(&old_values)
                .map(|(advantage, value)| advantage + value)
                .collect();
            estimates.push(EpisodeEstimates { episode, old_values, returns, advantages: vec![] });
            all_advantages.push(advantages);
        }
        whiten(&mut all_advantages);
        for (estimate, advantages) in estimates.iter_mut().zip(all_advantages) {
            estimate.advantages = advantages;
        }
        Ok(estimates)
    }

    /// Takes one optimiser step on the policy and the critic, and returns its metrics.
    fn update(
        &mut self,
        learner: &mut TrainableModel,
        minibatch: &[&EpisodeEstimates],
        rollout: &Rollout,
    ) -> Result<StepMetrics> {
        let sequences: Vec<&TokenSequence> =
            minibatch.iter().map(|estimate| &estimate.episode.sequence).collect();
        let num_tokens = count_targets(&sequences) as f64;

        // Backpropagate the policy loss.
        let log_ratio = |sequence: usize, token: usize, log_prob: f32| {
            f64::from(log_prob - minibatch[sequence].episode.old_log_prob(token))
        };
        let policy_term = |sequence: usize, token: usize, log_prob: f32| {
            let advantage = minibatch[sequence].advantages[token];
            policy_loss(log_ratio(sequence, token, log_prob), advantage, self.clip)
        };
        let loss_grad = LossGrad {
            temperature: rollout.settings.sampling.temperature as f32,
            log_prob_grad: &|target, log_prob| {
                (policy_term(target.sequence, target.index, log_prob).grad / num_tokens) as f32
            },
            logits_grad: None,
        };
        let policy = learner.forward_backward(&sequences, None, loss_grad)?;

        // Backpropagate the value loss. The critic has one row for each token of the minibatch.
        let hidden_states = concat(minibatch, |estimate| &estimate.episode.reference.hidden_states);
        let old_values = concat(minibatch, |estimate| &estimate.old_values);
        let returns = concat(minibatch, |estimate| &estimate.returns);
        let value_term = |row: usize, value: f32| {
            value_loss(value.into(), old_values[row], returns[row], self.value_clip)
        };
        let critic = self.critic.forward_backward(&hidden_states, None, |row, value| {
            (self.value_weight * value_term(row, value).grad / num_tokens) as f32
        })?;

        // Compute the metrics.
        let mut policy_terms: Vec<LossTerm> = vec![];
        let mut approx_kls = vec![];
        for (sequence, log_probs) in policy.log_probs.iter().enumerate() {
            for (token, &log_prob) in log_probs.iter().enumerate() {
                policy_terms.push(policy_term(sequence, token, log_prob));
                approx_kls.push(0.5 * log_ratio(sequence, token, log_prob).powi(2));
            }
        }
        let value_losses =
            critic.predictions.iter().enumerate().map(|(row, &value)| value_term(row, value).loss);
        let mut metrics = StepMetrics::from([
            ("policy_loss", mean(policy_terms.iter().map(|term| term.loss))),
            ("value_loss", mean(value_losses)),
            ("approx_kl", mean(approx_kls)),
            ("clip_fraction", mean(policy_terms.iter().map(|term| term.is_clipped.into()))),
        ]);

        // Update both, each at its own learning rate.
        let mut grads = policy.grads;
        grads.extend(critic.grads);
        let critic_group = ParamGroup { weights: &mut self.critic.weights, lr: self.value_lr };
        metrics.insert("grad_norm", learner.optimiser_step(grads, rollout.lr, Some(critic_group))?);
        Ok(metrics)
    }
}

/// Joins one field of every episode, end to end.
fn concat<E, T: Copy>(episodes: &[E], field: impl Fn(&E) -> &Vec<T>) -> Vec<T> {
    episodes.iter().flat_map(field).copied().collect()
}
