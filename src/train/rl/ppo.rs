//! Proximal policy optimisation: GAE, a clipped ratio and value, and several epochs for each rollout.
//!
//! The value head reads the reference policy's states, which the KL penalty has already paid for.
//! Its loss therefore never moves the policy.

use anyhow::Result;
use rand::seq::SliceRandom;

use super::arithmetic::{
    LossTerm, explained_variance, gae, policy_loss, token_rewards, value_loss, whiten,
};
use super::{Episode, RlAlgorithm, RlSettings, Rollout, StepMetrics, averaged};
use crate::model::network::LossGrad;
use crate::model::safetensors::Tensors;
use crate::model::score::ScoreOutput;
use crate::statistics::mean;
use crate::train::adamw::ParamGroup;
use crate::train::head::ScalarHead;
use crate::train::learner::{TrainableModel, count_targets};

pub struct Ppo {
    pub critic: ScalarHead,
    pub epochs: usize,
    pub minibatches: usize,
    pub gamma: f64,
    pub lambda: f64,
    pub clip: f64,
    pub value_clip: f64,
    pub value_weight: f64,
    pub value_lr: f64,
}

/// An episode, with what was estimated for each of its tokens before any update.
pub struct Estimated<'a> {
    pub episode: &'a Episode,
    pub values: Vec<f64>,
    pub returns: Vec<f64>,
    pub advantages: Vec<f64>,
}

impl RlAlgorithm for Ppo {
    fn needs(&self, _: &RlSettings) -> Option<ScoreOutput> {
        Some(ScoreOutput::HiddenStates)
    }

    fn own_weights(&mut self) -> Option<&mut Tensors> {
        Some(&mut self.critic.weights)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let estimated = self.estimate(rollout.episodes, rollout.settings.kl)?;
        let mut updates = vec![];
        for epoch in 0..self.epochs {
            let mut order = Vec::from_iter(&estimated);
            order.shuffle(&mut rollout.seed.derive("minibatches").at(epoch).rng());
            for minibatch in order.chunks(order.len().div_ceil(self.minibatches)) {
                updates.push(self.update(learner, minibatch, rollout)?);
            }
        }
        let mut figures = averaged(&updates);
        let (values, returns): (Vec<f64>, Vec<f64>) = tokens(&Vec::from_iter(&estimated))
            .map(|(one, index)| (one.values[index], one.returns[index]))
            .unzip();
        figures.insert("explained_variance", explained_variance(&values, &returns));
        Ok(figures)
    }
}

fn tokens<'a>(
    minibatch: &'a [&'a Estimated<'a>],
) -> impl Iterator<Item = (&'a Estimated<'a>, usize)> {
    minibatch.iter().flat_map(|&one| (0..one.values.len()).map(move |index| (one, index)))
}

impl Ppo {
    pub fn estimate<'a>(
        &self,
        episodes: &'a [Episode],
        kl_weight: f64,
    ) -> Result<Vec<Estimated<'a>>> {
        let (mut estimated, mut all_advantages) = (vec![], vec![]);
        for episode in episodes {
            let values: Vec<f64> = self
                .critic
                .predict(&episode.reference.hidden_states)?
                .into_iter()
                .map(f64::from)
                .collect();
            let advantages = gae(
                &token_rewards(&episode.token_kl(), kl_weight, episode.score),
                &values,
                self.gamma,
                self.lambda,
            );
            let returns = advantages
                .iter()
                .zip(&values)
                .map(|(advantage, value)| advantage + value)
                .collect();
            estimated.push(Estimated { episode, values, returns, advantages: vec![] });
            all_advantages.push(advantages);
        }
        whiten(&mut all_advantages);
        Ok(estimated
            .into_iter()
            .zip(all_advantages)
            .map(|(one, advantages)| Estimated { advantages, ..one })
            .collect())
    }

    fn update(
        &mut self,
        learner: &mut TrainableModel,
        minibatch: &[&Estimated],
        rollout: &Rollout,
    ) -> Result<StepMetrics> {
        let sequences = Vec::from_iter(minibatch.iter().map(|one| &one.episode.sequence));
        let (tokens, count) = (Vec::from_iter(tokens(minibatch)), count_targets(&sequences) as f64);

        let log_ratio = |(one, index): (&Estimated, usize), log_prob: f32| {
            f64::from(log_prob - one.episode.completion.token_stats[index].log_prob)
        };
        let policy = |token: (&Estimated, usize), log_prob| {
            policy_loss(log_ratio(token, log_prob), token.0.advantages[token.1], self.clip)
        };
        let loss = LossGrad {
            temperature: rollout.settings.sampling.temperature as f32,
            log_prob_grad: &|target, log_prob| {
                (policy((minibatch[target.sequence], target.index), log_prob).grad / count) as f32
            },
            logits_grad: None,
        };
        let (log_probs, mut gradients) = learner.gradients(&sequences, None, loss)?;

        let value = |token: usize, value: f32| {
            let (one, index) = tokens[token];
            value_loss(value.into(), one.values[index], one.returns[index], self.value_clip)
        };
        let states: Vec<f32> = minibatch
            .iter()
            .flat_map(|one| &one.episode.reference.hidden_states)
            .copied()
            .collect();
        let slope =
            |token, predicted| (self.value_weight * value(token, predicted).grad / count) as f32;
        let (values, critic_gradients) = self.critic.gradients(&states, None, slope)?;
        gradients.extend(critic_gradients);

        let scored = || tokens.iter().zip(log_probs.iter().flatten());
        let terms: Vec<LossTerm> =
            scored().map(|(&token, &log_prob)| policy(token, log_prob)).collect();
        let mut figures = StepMetrics::from([
            ("policy_loss", mean(terms.iter().map(|term| term.loss))),
            (
                "value_loss",
                mean(
                    values
                        .iter()
                        .enumerate()
                        .map(|(token, &predicted)| value(token, predicted).loss),
                ),
            ),
            (
                "approx_kl",
                mean(scored().map(|(&token, &log_prob)| 0.5 * log_ratio(token, log_prob).powi(2))),
            ),
            ("clip_fraction", mean(terms.iter().map(|term| term.is_clipped.into()))),
        ]);
        let critic = ParamGroup { weights: &mut self.critic.weights, lr: self.value_lr };
        figures.insert("grad_norm", learner.update(gradients, rollout.lr, Some(critic))?);
        Ok(figures)
    }
}
