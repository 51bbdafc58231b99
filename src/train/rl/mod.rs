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

use super::Figures;
use super::learner::{Frozen, Learner, total};
use super::schedule::Rate;
use super::state::{Resume, Snapshot};
use crate::model::checkpoint::Tensors;
use crate::model::generate::{self, Completion, Request, Sampling};
use crate::model::pack::Sequence;
use crate::model::score::{Keep, Scores, score};
use crate::random::Seed;
use crate::statistics::mean;

pub struct Settings<'a> {
    pub steps: usize,
    pub prompts_per_step: usize,
    pub samples: usize,
    pub rate: Rate,
    /// The weight of the KL divergence from the reference.
    pub kl: f64,
    pub sampling: Sampling,
    pub max_new_tokens: usize,
    pub stop: &'a [String],
    pub missing_eos_penalty: f64,
    pub seed: Seed,
}

pub struct Task {
    pub prompt: Vec<u32>,
    pub ends: Vec<u32>,
    /// The prompt with its gold answer, for an algorithm that learns from those.
    pub gold: Option<Sequence>,
}

/// Scores completions, each given with the index of its task.
pub type Grade<'a> = &'a dyn Fn(&[(usize, &str)]) -> Result<Vec<f64>>;

pub struct Episode {
    pub task: usize,
    pub completion: Completion,
    pub sequence: Sequence,
    /// The grader's, less any penalty for being cut off.
    pub score: f64,
    /// Empty where the algorithm has no use for it.
    pub reference: Scores,
}

impl Episode {
    /// log π − log π_ref, for each token.
    pub fn token_kl(&self) -> Vec<f64> {
        let pairs = self.completion.draws.iter().zip(&self.reference.log_probs);
        pairs.map(|(draw, reference)| f64::from(draw.log_prob - reference)).collect()
    }
}

/// All that one step's optimisation works from.
pub struct Rollout<'a> {
    /// Group after group.
    pub episodes: &'a [Episode],
    pub tasks: &'a [Task],
    pub reference: &'a Frozen,
    pub settings: &'a Settings<'a>,
    pub lr: f64,
    pub seed: Seed,
}

pub trait Algorithm {
    /// What it needs from the reference policy for every episode.
    fn needs(&self, settings: &Settings) -> Option<Keep>;
    /// Updates the learner, and returns figures for the log.
    fn optimise(&mut self, learner: &mut Learner, rollout: &Rollout) -> Result<Figures>;
    /// Weights that it trains beside the learner's.
    fn own_weights(&mut self) -> Option<&mut Tensors> {
        None
    }
}

/// The mean of each figure over a rollout's updates.
fn averaged(updates: &[Figures]) -> Figures {
    let names = updates.iter().take(1).flat_map(Figures::keys);
    names.map(|&name| (name, mean(updates.iter().map(|update| update[name])))).collect()
}

/// One line of the log. `kl` and `length` are per completion, and `entropy` is per token.
#[derive(Clone, Serialize)]
pub struct Step {
    pub step: usize,
    pub reward: f64,
    pub kl: f64,
    pub entropy: f64,
    pub length: f64,
    #[serde(flatten)]
    pub figures: Figures,
    pub lr: f64,
}

pub type Report<'a> = &'a mut dyn FnMut(&Step, &[Episode], Snapshot) -> Result<()>;

pub fn train(
    learner: &mut Learner,
    algorithm: &mut dyn Algorithm,
    tasks: &[Task],
    grade: Grade,
    settings: &Settings,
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
        order.shuffle(&mut settings.seed.of("order").at(epoch).rng());
        order
    });
    let mut order = order.skip(done * settings.prompts_per_step);
    for step in done + 1..=settings.steps {
        let chosen: Vec<usize> = order.by_ref().take(settings.prompts_per_step).collect();
        let (lr, seed) =
            (settings.rate.at(step - 1, settings.steps), settings.seed.of("step").at(step));
        let rollout = Rollout { episodes: &[], tasks, reference: &reference, settings, lr, seed };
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
    learner: &mut Learner,
    algorithm: &mut dyn Algorithm,
    step: usize,
    mut episodes: Vec<Episode>,
    rollout: Rollout,
) -> Result<(Step, Vec<Episode>)> {
    let Rollout { reference, settings, lr, .. } = rollout;
    // Where the reference gives no gradient, one group is enough for the log.
    let needs = algorithm.needs(settings);
    let compared = if needs.is_some() { episodes.len() } else { settings.samples };
    let sequences = Vec::from_iter(episodes[..compared].iter().map(|episode| &episode.sequence));
    let temperature = settings.sampling.temperature as f32;
    let scores =
        learner.score_as(reference, &sequences, temperature, needs.unwrap_or(Keep::LogProbs))?;
    episodes.iter_mut().zip(scores).for_each(|(episode, scores)| episode.reference = scores);

    let figures = algorithm.optimise(learner, &Rollout { episodes: &episodes, ..rollout })?;
    if step == settings.steps {
        // No later rollout would notice if this update ruined the weights.
        let after = score(&*learner.model.network, &[&episodes[0].sequence], 1.0, Keep::LogProbs)?;
        ensure!(total(&after[0].log_probs).is_finite(), "the model has diverged; lower `lr`");
    }
    let draws = episodes.iter().flat_map(|episode| &episode.completion.draws);
    let line = Step {
        step,
        reward: mean(episodes.iter().map(|episode| episode.score)),
        kl: mean(episodes[..compared].iter().map(|episode| episode.token_kl().iter().sum())),
        entropy: mean(draws.map(|draw| draw.entropy.into())),
        length: mean(episodes.iter().map(|episode| episode.completion.tokens.len() as f64)),
        figures,
        lr,
    };
    Ok((line, episodes))
}

fn sample(
    learner: &Learner,
    tasks: &[Task],
    chosen: &[usize],
    grade: Grade,
    settings: &Settings,
    seed: Seed,
) -> Result<Vec<Episode>> {
    let owners: Vec<usize> =
        chosen.iter().flat_map(|&task| std::iter::repeat_n(task, settings.samples)).collect();
    let request = |(sample, &task): (usize, &usize)| Request {
        prompt: &tasks[task].prompt,
        ends: &tasks[task].ends,
        sampling: settings.sampling,
        sample,
    };
    let requests: Vec<Request> = owners.iter().enumerate().map(request).collect();
    let generation = generate::Settings {
        seed,
        max_new_tokens: settings.max_new_tokens,
        stop: settings.stop,
        record_draws: true,
    };
    let completions = learner.model.generate(&requests, &generation, &mut |_| ())?;

    let scores = grade(&Vec::from_iter(
        owners.iter().zip(&completions).map(|(&task, completion)| (task, completion.text.as_str())),
    ))?;
    let episodes =
        owners.into_iter().zip(completions).zip(scores).map(|((task, completion), score)| {
            let mut sequence = Sequence::default();
            sequence.push(&tasks[task].prompt, false);
            sequence.push(&completion.tokens, true);
            let score = score - settings.missing_eos_penalty * f64::from(completion.cut_off);
            Episode { task, completion, sequence, score, reference: Scores::default() }
        });
    Ok(episodes.collect())
}
