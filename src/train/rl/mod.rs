//! The loop that every kind of reinforcement learning shares: sample, score, optimise, log.
//!
//! The reference policy is the model as it was given. Dropout is off, and all log-probabilities are
//! at the sampling temperature, so those recorded while sampling are the old policy's.

pub mod arithmetic;
pub mod grpo;
pub mod paper;
pub mod ppo;
pub mod rloo;
#[cfg(test)]
pub mod tests;

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use serde::Serialize;

use super::StepMetrics;
use super::learner::{ReferenceModel, TrainableModel, sum_log_probs};
use super::schedule::LrScheduler;
use super::state::{Resume, Snapshot};
use crate::model::generate::{self, Completion, GenerationRequest, SamplingParams};
use crate::model::pack::Sequence;
use crate::model::safetensors::Tensors;
use crate::model::score::{ScoreOutput, SequenceScores, score};
use crate::random::Seed;
use crate::statistics::mean;

pub struct RlSettings<'a> {
    pub steps: usize,
    pub prompts_per_step: usize,
    pub samples: usize,
    pub rate: LrScheduler,
    /// The weight of the KL divergence from the reference.
    pub kl: f64,
    pub sampling: SamplingParams,
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    pub missing_eos_penalty: f64,
    pub seed: Seed,
}

pub struct RlPrompt {
    pub tokens: Vec<u32>,
    pub eos_tokens: Vec<u32>,
    /// The prompt with its gold answer, for an algorithm that learns from those.
    pub gold: Option<Sequence>,
}

/// Scores completions, each given with the index of its task.
pub type RewardFn<'a> = &'a dyn Fn(&[(usize, &str)]) -> Result<Vec<f64>>;

pub struct Episode {
    pub prompt_index: usize,
    pub completion: Completion,
    pub sequence: Sequence,
    /// The grader's, less any penalty for being cut off.
    pub score: f64,
    /// Empty where the algorithm has no use for it.
    pub reference: SequenceScores,
}

impl Episode {
    /// log π − log π_ref, for each token.
    pub fn token_kl(&self) -> Vec<f64> {
        let pairs = self.completion.token_stats.iter().zip(&self.reference.log_probs);
        pairs.map(|(draw, reference)| f64::from(draw.log_prob - reference)).collect()
    }
}

/// All that one step's optimisation works from.
pub struct Rollout<'a> {
    /// Group after group.
    pub episodes: &'a [Episode],
    pub prompts: &'a [RlPrompt],
    pub reference: &'a ReferenceModel,
    pub settings: &'a RlSettings<'a>,
    pub lr: f64,
    pub seed: Seed,
}

pub trait RlAlgorithm {
    /// What it needs from the reference policy for every episode.
    fn needs(&self, settings: &RlSettings) -> Option<ScoreOutput>;
    /// Updates the learner, and returns figures for the log.
    fn optimise(&mut self, learner: &mut TrainableModel, rollout: &Rollout) -> Result<StepMetrics>;
    /// Weights that it trains beside the learner's.
    fn own_weights(&mut self) -> Option<&mut Tensors> {
        None
    }
}

/// The mean of each figure over a rollout's updates.
fn averaged(updates: &[StepMetrics]) -> StepMetrics {
    let names = updates.iter().take(1).flat_map(StepMetrics::keys);
    names.map(|&name| (name, mean(updates.iter().map(|update| update[name])))).collect()
}

/// One line of the log. `kl` and `length` are per completion, and `entropy` is per token.
#[derive(Clone, Serialize)]
pub struct RlStepLog {
    pub step: usize,
    pub reward: f64,
    pub kl: f64,
    pub entropy: f64,
    pub length: f64,
    #[serde(flatten)]
    pub metrics: StepMetrics,
    pub lr: f64,
}

pub type Report<'a> = &'a mut dyn FnMut(&RlStepLog, &[Episode], Snapshot) -> Result<()>;

pub fn train(
    learner: &mut TrainableModel,
    algorithm: &mut dyn RlAlgorithm,
    tasks: &[RlPrompt],
    grade: RewardFn,
    settings: &RlSettings,
    resume: Resume,
    report: Report,
) -> Result<()> {
    let (reference, mut done) = (learner.freeze()?, 0);
    if let Some((finished, mut state)) = resume {
        learner.restore(&mut state)?;
        algorithm.own_weights().into_iter().for_each(|weights| *weights = state.take("algorithm"));
        done = finished;
    }
    let order = (0..).flat_map(|epoch| {
        let mut order = Vec::from_iter(0..tasks.len());
        order.shuffle(&mut settings.seed.derive("order").at(epoch).rng());
        order
    });
    let mut order = order.skip(done * settings.prompts_per_step);
    for step in done + 1..=settings.steps {
        let chosen: Vec<usize> = order.by_ref().take(settings.prompts_per_step).collect();
        let (lr, seed) =
            (settings.rate.at(step - 1, settings.steps), settings.seed.derive("step").at(step));
        let rollout =
            Rollout { episodes: &[], prompts: tasks, reference: &reference, settings, lr, seed };
        let (line, episodes) = sample(learner, tasks, &chosen, grade, settings, seed)
            .and_then(|episodes| learn(learner, algorithm, step, episodes, rollout))
            .with_context(|| format!("training failed at step {step} of {}", settings.steps))?;
        let own = algorithm.own_weights().cloned().unwrap_or_default();
        report(&line, &episodes, &|| Ok(learner.state()?.with("algorithm", own.clone())))?;
    }
    Ok(())
}

/// Compares `episodes` with the reference, and optimises on them.
fn learn(
    learner: &mut TrainableModel,
    algorithm: &mut dyn RlAlgorithm,
    step: usize,
    mut episodes: Vec<Episode>,
    rollout: Rollout,
) -> Result<(RlStepLog, Vec<Episode>)> {
    let Rollout { reference, settings, lr, .. } = rollout;
    // Where the reference gives no gradient, one group is enough for the log.
    let needs = algorithm.needs(settings);
    let compared = if needs.is_some() { episodes.len() } else { settings.samples };
    let sequences = Vec::from_iter(episodes[..compared].iter().map(|episode| &episode.sequence));
    let temperature = settings.sampling.temperature as f32;
    let scores = learner.score_as(
        reference,
        &sequences,
        temperature,
        needs.unwrap_or(ScoreOutput::LogProbs),
    )?;
    episodes.iter_mut().zip(scores).for_each(|(episode, scores)| episode.reference = scores);

    let figures = algorithm.optimise(learner, &Rollout { episodes: &episodes, ..rollout })?;
    if step == settings.steps {
        // No later rollout would notice if this update ruined the weights.
        let after =
            score(&*learner.model.network, &[&episodes[0].sequence], 1.0, ScoreOutput::LogProbs)?;
        ensure!(
            sum_log_probs(&after[0].log_probs).is_finite(),
            "the model has diverged; lower `lr`"
        );
    }
    let draws = episodes.iter().flat_map(|episode| &episode.completion.token_stats);
    let line = RlStepLog {
        step,
        reward: mean(episodes.iter().map(|episode| episode.score)),
        kl: mean(episodes[..compared].iter().map(|episode| episode.token_kl().iter().sum())),
        entropy: mean(draws.map(|draw| draw.entropy.into())),
        length: mean(episodes.iter().map(|episode| episode.completion.tokens.len() as f64)),
        metrics: figures,
        lr,
    };
    Ok((line, episodes))
}

fn sample(
    learner: &TrainableModel,
    tasks: &[RlPrompt],
    chosen: &[usize],
    grade: RewardFn,
    settings: &RlSettings,
    seed: Seed,
) -> Result<Vec<Episode>> {
    let owners: Vec<usize> =
        chosen.iter().flat_map(|&task| std::iter::repeat_n(task, settings.samples)).collect();
    let request = |(sample, &task): (usize, &usize)| GenerationRequest {
        prompt: &tasks[task].tokens,
        eos_tokens: &tasks[task].eos_tokens,
        sampling: settings.sampling,
        sample_index: sample,
    };
    let requests: Vec<GenerationRequest> = owners.iter().enumerate().map(request).collect();
    let generation = generate::BatchSettings {
        seed,
        max_new_tokens: settings.max_new_tokens,
        stop: settings.stop,
        record_stats: true,
    };
    let completions = learner.model.generate(&requests, &generation, &mut |_| ())?;

    let scores = grade(&Vec::from_iter(
        owners.iter().zip(&completions).map(|(&task, completion)| (task, completion.text.as_str())),
    ))?;
    let episodes =
        owners.into_iter().zip(completions).zip(scores).map(|((task, completion), score)| {
            let mut sequence = Sequence::default();
            sequence.push(&tasks[task].tokens, false);
            sequence.push(&completion.tokens, true);
            let score = score - settings.missing_eos_penalty * f64::from(completion.cut_off);
            Episode {
                prompt_index: task,
                completion,
                sequence,
                score,
                reference: SequenceScores::default(),
            }
        });
    Ok(episodes.collect())
}
