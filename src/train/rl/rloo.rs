//! REINFORCE with a leave-one-out baseline. Each rollout gives one update, so the ratio to the
//! sampling policy is 1 and is never clipped.

use anyhow::Result;

use super::arithmetic::{leave_one_out, policy_loss};
use super::{Episode, RlAlgorithm, RlSettings, Rollout, StepMetrics};
use crate::model::network::LossGrad;
use crate::model::score::ScoreOutput;
use crate::statistics::mean;
use crate::train::learner::{TrainableModel, sum_log_probs};

pub struct Rloo;

pub fn advantages(episodes: &[Episode], settings: &RlSettings) -> Vec<f64> {
    let reward =
        |episode: &Episode| episode.score - settings.kl * episode.token_kl().iter().sum::<f64>();
    let rewards: Vec<f64> = episodes.iter().map(reward).collect();
    rewards.chunks(settings.samples).flat_map(leave_one_out).collect()
}

impl RlAlgorithm for Rloo {
    fn needs(&self, settings: &RlSettings) -> Option<ScoreOutput> {
        (settings.kl > 0.0).then_some(ScoreOutput::LogProbs)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, settings, .. } = *rollout;
        let advantages = advantages(episodes, settings);
        let (useful, advantages): (Vec<&Episode>, Vec<f64>) =
            episodes.iter().zip(advantages).filter(|(_, advantage)| *advantage != 0.0).unzip();
        let mut figures =
            StepMetrics::from([("trained_share", useful.len() as f64 / episodes.len() as f64)]);
        if useful.is_empty() {
            return Ok(figures);
        }

        let slopes = Vec::from_iter(
            advantages
                .iter()
                .map(|&advantage| policy_loss(0.0, advantage, 0.0).grad / episodes.len() as f64),
        );
        let loss = LossGrad {
            temperature: settings.sampling.temperature as f32,
            log_prob_grad: &|target, _| slopes[target.sequence] as f32,
            logits_grad: None,
        };
        let sequences = Vec::from_iter(useful.iter().map(|episode| &episode.sequence));
        let (log_probs, gradients) = learner.gradients(&sequences, None, loss)?;

        let sampled = useful.iter().map(|episode| {
            episode.completion.token_stats.iter().map(|draw| f64::from(draw.log_prob)).sum::<f64>()
        });
        figures.insert(
            "ratio",
            mean(
                log_probs
                    .iter()
                    .zip(sampled)
                    .map(|(now, sampled)| (sum_log_probs(now) - sampled).exp()),
            ),
        );
        figures.insert("grad_norm", learner.update(gradients, rollout.lr, None)?);
        Ok(figures)
    }
}
