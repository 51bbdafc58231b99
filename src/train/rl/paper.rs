//! The loss that the reflection paper calls PPO, which `objective: paper` selects. It is a weighted
//! likelihood with an exact KL penalty, and has no ratio, clip or critic.
//!
//! ```text
//! weight        = 1 / (1 + max(0, score))    gold answers join the episodes with a score of 1
//! sequence_loss = sum(-weight * log π(token) + kl_coef * KL(π ‖ π_ref))   over its target tokens
//! loss          = mean(sequence_loss)
//! ```
//!
//! The KL divergence is over the whole vocabulary. π_ref's logits are recomputed from its hidden
//! states, which are far smaller.

use anyhow::Result;
use candle_core::{D, Tensor};

use super::{Episode, RlAlgorithm, RlSettings, Rollout};
use crate::model::network::LossGrad;
use crate::model::pack::{TargetToken, TokenSequence};
use crate::model::score::{SequenceScores, WantedScores, logits_from_states};
use crate::train::StepMetrics;
use crate::train::trainable_model::TrainableModel;

const GOLD_SCORE: f64 = 1.0;

/// The reflection paper's algorithm: each sample's likelihood, weighted by a function of its score.
pub struct WeightedLikelihood {
    /// The number of updates on each rollout.
    pub epochs: usize,
}

impl RlAlgorithm for WeightedLikelihood {
    fn reference_output(&self, _: &RlSettings) -> Option<WantedScores> {
        Some(WantedScores::HiddenStates)
    }

    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics> {
        let Rollout { episodes, prompts, reference, settings, lr, .. } = *rollout;
        let temperature = settings.sampling.temperature;

        // Run the reference policy on each group's gold answer.
        let gold: Vec<&TokenSequence> = episodes
            .iter()
            .step_by(settings.group_size)
            .filter_map(|episode| prompts[episode.prompt_index].gold.as_ref())
            .collect();
        let gold_references = learner.score_reference(
            reference,
            &gold,
            temperature as f32,
            WantedScores::HiddenStates,
        )?;

        // Train on the episodes that have a score, followed by the gold answers.
        let scored: Vec<&Episode> =
            episodes.iter().filter(|episode| episode.score.is_some()).collect();
        let sequences: Vec<&TokenSequence> =
            scored.iter().map(|episode| &episode.sequence).chain(gold).collect();
        let references: Vec<&SequenceScores> =
            scored.iter().map(|episode| &episode.reference).chain(&gold_references).collect();
        let weight = |sequence: usize| {
            let score = scored.get(sequence).and_then(|episode| episode.score);
            likelihood_weight(score.unwrap_or(GOLD_SCORE))
        };
        let num_sequences = sequences.len() as f64;

        let mut metrics = StepMetrics::new();
        for _ in 0..self.epochs {
            // `probs` and the result are `[groups, vocab_size]`.
            let kl_logits_grad = |groups: &[&[TargetToken]], probs: &Tensor| {
                let scores_of = |sequence: usize| references[sequence];
                let ref_logits =
                    (logits_from_states(learner.network_of(reference), groups, scores_of)?
                        / temperature)?;
                Ok((kl_grad(probs, &ref_logits)?
                    * (settings.kl_coef / temperature / num_sequences))?)
            };
            let loss_grad = LossGrad {
                temperature: temperature as f32,
                log_prob_grad: &|target, _| (-weight(target.sequence) / num_sequences) as f32,
                logits_grad: Some(&kl_logits_grad),
            };
            let grads = learner.forward_backward(&sequences, None, loss_grad)?.grads;
            metrics.insert("grad_norm", learner.optimiser_step(grads, lr, None)?);
        }
        Ok(metrics)
    }
}

/// Returns the weight of a sample's likelihood loss. As the paper has it, it falls as the score rises.
fn likelihood_weight(score: f64) -> f64 {
    (1.0 + score.max(0.0)).recip()
}

/// Returns the gradient of KL(p ‖ q) with respect to the logits of p. All are `[rows, vocab_size]`.
///
/// It is `p * (log_ratio - sum(p * log_ratio))`. The normalizer of q cancels, so q's logits will do.
fn kl_grad(p: &Tensor, q_logits: &Tensor) -> Result<Tensor> {
    let log_ratio = ((p + 1e-30)?.log()? - q_logits)?;
    let mean_log_ratio = (p * &log_ratio)?.sum_keepdim(D::Minus1)?;
    Ok((p * log_ratio.broadcast_sub(&mean_log_ratio)?)?)
}

#[cfg(test)]
mod tests {
    use candle_core::Var;

    use super::*;
    use crate::model::tests::{assert_close, flat_values, random_tensor};

    #[test]
    fn the_likelihood_weight_falls_with_the_score() {
        assert_eq!([-1.0, 0.0, 1.0].map(likelihood_weight), [1.0, 1.0, 0.5]);
    }

    #[test]
    fn the_exact_kl_gradient_is_what_differentiation_gives() {
        let logits = Var::from_tensor(&random_tensor("p", &[3, 11])).unwrap();
        let ref_logits = random_tensor("q", &[3, 11]);
        let log_softmax = |logits: &Tensor| candle_nn::ops::log_softmax(logits, D::Minus1).unwrap();
        let p = log_softmax(&logits).exp().unwrap();
        let log_ratio = (log_softmax(&logits) - log_softmax(&ref_logits)).unwrap();
        let divergence = (&p * log_ratio).unwrap().sum_all().unwrap();
        let expected = flat_values(divergence.backward().unwrap().get(&logits).unwrap());
        assert_close(&flat_values(&kl_grad(&p, &ref_logits).unwrap()), &expected, 1e-5);
    }
}
