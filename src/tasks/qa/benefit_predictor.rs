//! A gate that predicts what a search would add to an answer's score, from what is known before it.
//!
//! Its features are a frozen encoder's states, the answer's probability, and their product: how much a
//! likely answer says depends on the kind of question. The targets are few and noisy, so the fit is linear.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::score::{ScoreOutput, score};
use crate::model::text::tokenizer::Prompt;
use crate::statistics::{mean, variance};
use crate::train::ridge::{Observation, Ridge, Trial, cross_validate};

const FILE: &str = "gate.json";
const MOST_TOKENS: usize = 1024;

/// What is known of a question before any search.
pub struct Evidence {
    pub state: Vec<f32>,
    pub probability: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Predictor {
    states: Vec<Scale>,
    probability: Scale,
    ridge: Ridge,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Scale {
    mean: f64,
    deviation: f64,
}

impl Scale {
    fn of(values: impl Iterator<Item = f64>) -> Self {
        let values = Vec::from_iter(values);
        Self { mean: mean(values.iter().copied()), deviation: variance(&values).sqrt() }
    }

    fn apply(self, value: f64) -> f64 {
        (value - self.mean) / (self.deviation + 1e-6)
    }
}

/// For each prompt and answer: the mean of the encoder's states, which tells the topic, and then the last.
pub fn states(encoder: &Model, pairs: &[(&Prompt, &str)]) -> Result<Vec<Vec<f32>>> {
    let (width, most) =
        (encoder.config.hidden_size, MOST_TOKENS.min(encoder.config.max_position_embeddings));
    let sequences = pairs.iter().map(|(prompt, completion)| {
        let mut sequence = encoder.tokenizer.encode_for_reward(prompt, completion, most)?;
        sequence.targets = Vec::from_iter(1..sequence.tokens.len());
        Ok(sequence)
    });
    let sequences = sequences.collect::<Result<Vec<_>>>()?;
    let scores =
        score(&*encoder.network, &Vec::from_iter(&sequences), 1.0, ScoreOutput::HiddenStates)?;
    let pooled = |all: &[f32]| {
        let column = |index| mean(all.chunks(width).map(|state| f64::from(state[index]))) as f32;
        (0..width).map(column).chain(all[all.len() - width..].iter().copied()).collect()
    };
    Ok(scores.iter().map(|scores| pooled(&scores.hidden_states)).collect())
}

fn features(states: &[Scale], probability: Scale, evidence: &Evidence) -> Vec<f64> {
    let (likely, norm) =
        (0.5 * probability.apply(evidence.probability), (states.len() as f64).sqrt());
    let state =
        states.iter().zip(&evidence.state).map(|(scale, &value)| scale.apply(value.into()) / norm);
    state.clone().chain(state.map(|value| value * likely)).chain([likely]).collect()
}

impl Predictor {
    /// Each row has the score that a search added, and its fold. The best penalty's trial comes first.
    pub fn fit(rows: &[(Evidence, f64, usize)]) -> (Self, Vec<Trial>) {
        let known = || rows.iter().map(|(evidence, ..)| evidence);
        let column = |index: usize| Scale::of(known().map(|one| one.state[index].into()));
        let states = Vec::from_iter((0..rows[0].0.state.len()).map(column));
        let probability = Scale::of(known().map(|one| one.probability));
        let observations = Vec::from_iter(rows.iter().map(|&(ref evidence, target, fold)| {
            Observation { features: features(&states, probability, evidence), target, fold }
        }));
        let mut trials = cross_validate(&observations);
        trials.sort_by(|a, b| a.rmse.total_cmp(&b.rmse));
        let ridge = Ridge::fit(&Vec::from_iter(&observations), trials[0].penalty);
        (Self { states, probability, ridge }, trials)
    }

    pub fn benefit(&self, evidence: &Evidence) -> f64 {
        self.ridge.predict(&features(&self.states, self.probability, evidence))
    }

    pub fn read(files: &ModelFiles) -> Result<Self> {
        serde_json::from_value(files.json(FILE)?).context(FILE)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        Ok(fs_err::write(folder.join(FILE), serde_json::to_vec(self)?)?)
    }
}
