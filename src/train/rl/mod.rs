//! The loop that every RL algorithm shares: sample a rollout, grade it, optimise on it, and log.
//!
//! ```text
//! episode   one sampled completion of a prompt, with its score if the grader gave one
//! group     the episodes of one prompt
//! rollout   all the episodes of one step, group after group
//! π         the policy that is being trained
//! π_old     the policy when it sampled the rollout
//! π_ref     the reference policy: the model as it was given
//! ```
//!
//! Dropout is off, and all log-probabilities are at the sampling temperature, so those recorded while
//! sampling are π_old's. A new algorithm is a file beside `rloo.rs` that implements [`RlAlgorithm`].

mod advantages;
pub mod grpo;
pub mod paper;
pub mod ppo;
mod prompt_order;
pub mod rloo;
#[cfg(test)]
pub mod tests;

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde::Serialize;

use self::prompt_order::PromptOrder;
use super::StepMetrics;
use super::schedule::LrScheduler;
use super::state::{ResumePoint, SnapshotFn};
use super::trainable_model::{ReferenceModel, TrainableModel, sum_log_probs};
use crate::model::generate::{BatchSettings, Completion, GenerationRequest, SamplingParams};
use crate::model::pack::TokenSequence;
use crate::model::safetensors::Tensors;
use crate::model::score::{SequenceScores, WantedScores, score};
use crate::random::Seed;
use crate::statistics::mean;

/// The hyperparameters that all RL algorithms share.
pub struct RlSettings<'a> {
    /// The number of rollouts.
    pub steps: usize,
    pub prompts_per_step: usize,
    /// How many of a rollout's prompts may repeat from the one before, because their scores differed.
    pub max_revisits: usize,
    /// The number of episodes in a group.
    pub group_size: usize,
    pub lr_scheduler: LrScheduler,
    /// The weight of the KL divergence from the reference policy.
    pub kl_coef: f64,
    pub sampling: SamplingParams,
    pub max_new_tokens: usize,
    /// The texts that end a completion.
    pub stop: &'a [String],
    /// This is subtracted from the score of a completion that is cut off.
    pub missing_eos_penalty: f64,
    pub seed: Seed,
}

/// A tokenized prompt to train on.
pub struct RlPrompt {
    pub tokens: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    /// The prompt with its gold answer, for an algorithm that learns from those.
    pub gold: Option<TokenSequence>,
}

/// A completion to grade.
#[derive(Clone, Copy)]
pub struct RewardRequest<'a> {
    pub prompt_index: usize,
    pub completion: &'a str,
}

/// What the grader gives one completion.
#[derive(Clone, Default)]
pub struct Reward {
    /// A completion with no score is not trained on, and is in no baseline.
    pub score: Option<f64>,
    /// The named parts of the score that apply to this completion. They are only logged.
    pub parts: IndexMap<String, f64>,
}

/// Returns one reward for each request, in order.
pub type RewardFn<'a> = &'a dyn Fn(&[RewardRequest]) -> Result<Vec<Reward>>;

/// One sampled completion of a prompt, with its score.
pub struct Episode {
    pub prompt_index: usize,
    pub completion: Completion,
    /// The prompt and the completion together. The completion's tokens are its targets.
    pub sequence: TokenSequence,
    /// The grader's score, minus any `missing_eos_penalty`. An episode with none gets no gradient.
    pub score: Option<f64>,
    /// The parts of the grader's score.
    pub parts: IndexMap<String, f64>,
    /// The reference policy's scores for `sequence`. They may be empty if the algorithm needs none.
    pub reference: SequenceScores,
}

impl Episode {
    /// Returns log π_old for the completion's token at index `token`.
    fn old_log_prob(&self, token: usize) -> f32 {
        self.completion.token_stats[token].log_prob
    }

    /// Returns `log π_old - log π_ref` for each token, or nothing if `reference` is empty.
    fn token_kl(&self) -> Vec<f64> {
        let pairs = self.completion.token_stats.iter().zip(&self.reference.log_probs);
        pairs.map(|(stats, ref_log_prob)| f64::from(stats.log_prob - ref_log_prob)).collect()
    }

    /// Returns `log π_old - log π_ref` for the whole completion.
    fn sequence_kl(&self) -> f64 {
        self.token_kl().iter().sum()
    }
}

/// One step's episodes, with all else that an algorithm needs to optimise on them.
pub struct Rollout<'a> {
    /// The episodes, group after group.
    pub episodes: &'a [Episode],
    /// All prompts of the run, which `Episode::prompt_index` refers to.
    pub prompts: &'a [RlPrompt],
    pub reference: &'a ReferenceModel,
    pub settings: &'a RlSettings<'a>,
    /// The learning rate of this step.
    pub lr: f64,
    /// The seed of this step.
    pub seed: Seed,
}

/// A way to update the policy from a rollout.
pub trait RlAlgorithm {
    /// Returns what the algorithm needs in `Episode::reference`, if anything.
    fn reference_output(&self, settings: &RlSettings) -> Option<WantedScores>;
    /// Updates the policy, and returns metrics for the log. At least one episode has a score.
    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics>;
    /// Returns any weights that it trains beside the policy, so that checkpoints include them.
    fn extra_weights(&mut self) -> Option<&mut Tensors> {
        None
    }
}

/// One line of the training log. Steps count from 1.
#[derive(Clone, Serialize)]
pub struct RlStepLog {
    pub step: usize,
    /// The mean score of the episodes that have one.
    pub reward: Option<f64>,
    /// The number of episodes with no score, if there are any.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unscored: Option<NonZeroUsize>,
    /// The mean of `log π_old - log π_ref` per completion.
    pub kl: f64,
    /// The mean entropy per token.
    pub entropy: f64,
    /// The mean number of tokens per completion.
    pub length: f64,
    #[serde(flatten)]
    pub metrics: StepMetrics,
    pub lr: f64,
}

/// Is called after each step, with its line of the log, its episodes, and a way to checkpoint.
pub type RlStepCallback<'a> = &'a mut dyn FnMut(&RlStepLog, &[Episode], SnapshotFn) -> Result<()>;

/// Trains `learner` with `algorithm`, for `settings.steps` rollouts.
pub fn train(
    learner: &mut TrainableModel,
    algorithm: &mut dyn RlAlgorithm,
    prompts: &[RlPrompt],
    reward_fn: RewardFn,
    settings: &RlSettings,
    resume: Option<ResumePoint>,
    on_step: RlStepCallback,
) -> Result<()> {
    // The reference is frozen before a checkpoint is restored, so it is always the model as given.
    let reference = learner.freeze()?;
    let mut steps_done = 0;
    let mut saved_order = Tensors::new();
    if let Some(ResumePoint { finished: finished_steps, mut state }) = resume {
        saved_order = state.take_part("prompts");
        learner.restore(&mut state)?;
        if let Some(weights) = algorithm.extra_weights() {
            *weights = state.take_part("algorithm");
        }
        steps_done = finished_steps;
    }
    let mut prompt_order = PromptOrder::new(prompts.len(), settings, steps_done, &saved_order)?;

    for step in steps_done + 1..=settings.steps {
        let failed = || format!("training failed at step {step} of {}", settings.steps);
        let lr = settings.lr_scheduler.lr_at(step - 1, settings.steps);
        let seed = settings.seed.derive("step").at(step);

        // Sample and grade a group of episodes for each of the step's prompts.
        let batch = prompt_order.next_batch(settings);
        let mut episodes = sample_episodes(learner, prompts, &batch, reward_fn, settings, seed)
            .with_context(failed)?;
        prompt_order.revisit(&episodes, settings);

        // Run the reference policy. If only the log needs it, one group is enough.
        let needed = algorithm.reference_output(settings);
        let num_compared = if needed.is_some() { episodes.len() } else { settings.group_size };
        let output = needed.unwrap_or(WantedScores::LogProbs);
        add_reference_scores(learner, &reference, &mut episodes[..num_compared], settings, output)
            .with_context(failed)?;

        // Update the policy, unless no episode has a score.
        let scores: Vec<f64> = episodes.iter().filter_map(|episode| episode.score).collect();
        let rollout =
            Rollout { episodes: &episodes, prompts, reference: &reference, settings, lr, seed };
        let metrics = if scores.is_empty() {
            StepMetrics::new()
        } else {
            algorithm.optimise(learner, &rollout).with_context(failed)?
        };
        if step == settings.steps {
            // No later rollout would notice if this update ruined the weights.
            ensure_not_diverged(learner, &episodes[0].sequence).with_context(failed)?;
        }

        // Log the step, and offer a checkpoint.
        let token_stats = episodes.iter().flat_map(|episode| &episode.completion.token_stats);
        let log = RlStepLog {
            step,
            reward: (!scores.is_empty()).then(|| mean(scores.iter().copied())),
            unscored: NonZeroUsize::new(episodes.len() - scores.len()),
            kl: mean(episodes[..num_compared].iter().map(Episode::sequence_kl)),
            entropy: mean(token_stats.map(|stats| stats.entropy.into())),
            length: mean(episodes.iter().map(|episode| episode.completion.tokens.len() as f64)),
            metrics,
            lr,
        };
        let extra_weights = algorithm.extra_weights().cloned().unwrap_or_default();
        let snapshot = || {
            let state = learner.state()?.with_part("algorithm", extra_weights.clone());
            Ok(state.with_part("prompts", prompt_order.state()?))
        };
        on_step(&log, &episodes, &snapshot)?;
    }
    Ok(())
}

/// Samples and grades a group of episodes for each prompt index in `batch`.
fn sample_episodes(
    learner: &TrainableModel,
    prompts: &[RlPrompt],
    batch: &[usize],
    reward_fn: RewardFn,
    settings: &RlSettings,
    seed: Seed,
) -> Result<Vec<Episode>> {
    let prompt_indices: Vec<usize> =
        batch.iter().flat_map(|&index| std::iter::repeat_n(index, settings.group_size)).collect();
    let requests: Vec<GenerationRequest> = prompt_indices
        .iter()
        .enumerate()
        .map(|(sample_index, &prompt_index)| GenerationRequest {
            prompt: &prompts[prompt_index].tokens,
            eos_tokens: &prompts[prompt_index].eos_tokens,
            choices: None,
            sampling: settings.sampling,
            sample_index,
        })
        .collect();
    let batch_settings = BatchSettings {
        seed,
        max_new_tokens: settings.max_new_tokens,
        stop: settings.stop,
        record_stats: true,
    };
    let completions = learner.model.generate(&requests, &batch_settings, &mut |_| ())?;

    let to_grade: Vec<RewardRequest> = (prompt_indices.iter().zip(&completions))
        .map(|(&prompt_index, completion)| RewardRequest {
            prompt_index,
            completion: &completion.text,
        })
        .collect();
    let rewards = reward_fn(&to_grade)?;
    check_rewards(&to_grade, &rewards)?;

    let mut episodes = Vec::with_capacity(completions.len());
    for ((prompt_index, completion), Reward { score, parts }) in
        prompt_indices.into_iter().zip(completions).zip(rewards)
    {
        let mut sequence = TokenSequence::default();
        sequence.push(&prompts[prompt_index].tokens, false);
        sequence.push(&completion.tokens, true);
        let penalty = settings.missing_eos_penalty * f64::from(completion.cut_off);
        let score = score.map(|score| score - penalty);
        let reference = SequenceScores::default();
        episodes.push(Episode { prompt_index, completion, sequence, score, parts, reference });
    }
    Ok(episodes)
}

/// Fails unless each request has a reward, all of whose numbers are finite.
fn check_rewards(requests: &[RewardRequest], rewards: &[Reward]) -> Result<()> {
    ensure!(
        rewards.len() == requests.len(),
        "the grader gave {} rewards to {} samples",
        rewards.len(),
        requests.len()
    );
    for (request, reward) in requests.iter().zip(rewards) {
        for value in reward.score.iter().chain(reward.parts.values()) {
            ensure!(
                value.is_finite(),
                "the grader gave {value} to a sample of row {}; a score must be finite, or null",
                request.prompt_index + 1
            );
        }
    }
    Ok(())
}

/// Fills in `Episode::reference` for each of `episodes`.
fn add_reference_scores(
    learner: &mut TrainableModel,
    reference: &ReferenceModel,
    episodes: &mut [Episode],
    settings: &RlSettings,
    output: WantedScores,
) -> Result<()> {
    let sequences: Vec<&TokenSequence> = episodes.iter().map(|episode| &episode.sequence).collect();
    let temperature = settings.sampling.temperature as f32;
    let scores = learner.score_reference(reference, &sequences, temperature, output)?;
    for (episode, scores) in episodes.iter_mut().zip(scores) {
        episode.reference = scores;
    }
    Ok(())
}

/// Fails unless the model gives `sequence` a finite log-probability.
fn ensure_not_diverged(learner: &TrainableModel, sequence: &TokenSequence) -> Result<()> {
    let scores = score(&*learner.model.network, &[sequence], 1.0, WantedScores::LogProbs)?;
    ensure!(sum_log_probs(&scores[0].log_probs).is_finite(), "the model has diverged; lower `lr`");
    Ok(())
}

/// Returns the mean of each metric over a rollout's updates, which must all have the same metrics.
fn mean_metrics(updates: &[StepMetrics]) -> StepMetrics {
    let Some(first) = updates.first() else { return StepMetrics::new() };
    first.keys().map(|&name| (name, mean(updates.iter().map(|update| update[name])))).collect()
}
