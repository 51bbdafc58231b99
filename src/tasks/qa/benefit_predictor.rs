//! A ridge regression that predicts what a search would add to an answer's score, before the search.
//!
//! Its features are a frozen encoder's embedding of the question and answer, the answer's probability,
//! and their product, because how much a high probability means depends on the kind of question.
//! The targets are few and noisy, so the model is linear.

use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::model::Model;
use crate::model::files::ModelFiles;
use crate::model::score::{WantedScores, score};
use crate::model::text::prompt::Prompt;
use crate::statistics::{mean, variance};
use crate::train::ridge::{RidgeObservation, RidgePenaltyScore, RidgeRegression, cross_validate};

const FILE_NAME: &str = "gate.json";
const MAX_TOKENS: usize = 1024;

/// What is known of a question and its answer before any search.
pub struct PredictorInput {
    /// The output of `embed_answers`.
    pub embedding: Vec<f32>,
    /// The probability that the model gave to the whole answer.
    pub probability: f64,
}

/// A fitted regression with the scaling of its features, as it is stored in `gate.json`.
#[derive(Serialize, Deserialize)]
pub struct BenefitPredictor {
    #[serde(rename = "states")]
    embedding_scalers: Vec<StandardScaler>,
    #[serde(rename = "probability")]
    probability_scaler: StandardScaler,
    ridge: RidgeRegression,
}

/// The mean and standard deviation of one feature in the training data.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct StandardScaler {
    mean: f64,
    deviation: f64,
}

impl StandardScaler {
    fn fit(values: impl Iterator<Item = f64>) -> Self {
        let values: Vec<f64> = values.collect();
        Self { mean: mean(values.iter().copied()), deviation: variance(&values).sqrt() }
    }

    fn standardize(self, value: f64) -> f64 {
        (value - self.mean) / (self.deviation + 1e-6)
    }
}

/// Returns an embedding of `2 * hidden_size` values for each pair of a prompt and its completion.
pub fn embed_answers<'a>(
    encoder: &Model,
    answers: impl Iterator<Item = (&'a Prompt, &'a str)>,
) -> Result<Vec<Vec<f32>>> {
    let max_tokens = MAX_TOKENS.min(encoder.config.max_position_embeddings);
    let mut sequences = vec![];
    for (prompt, completion) in answers {
        let mut sequence = encoder.tokenizer.encode_for_reward(prompt, completion, max_tokens)?;
        sequence.targets = (1..sequence.tokens.len()).collect();
        sequences.push(sequence);
    }
    let sequences: Vec<_> = sequences.iter().collect();
    let outputs = score(&*encoder.network, &sequences, 1.0, WantedScores::HiddenStates)?;
    let hidden_size = encoder.config.hidden_size;
    Ok(outputs.iter().map(|output| pool_states(&output.hidden_states, hidden_size)).collect())
}

/// Pools `[tokens, hidden_size]` states into their mean, which tells the topic, followed by the last.
fn pool_states(hidden_states: &[f32], hidden_size: usize) -> Vec<f32> {
    let mean_state = (0..hidden_size).map(|index| {
        mean(hidden_states.chunks(hidden_size).map(|state| f64::from(state[index]))) as f32
    });
    let last_state = &hidden_states[hidden_states.len() - hidden_size..];
    mean_state.chain(last_state.iter().copied()).collect()
}

/// Returns the scaled embedding, then its product with the scaled probability, then that probability.
fn make_features(
    embedding_scalers: &[StandardScaler],
    probability_scaler: StandardScaler,
    input: &PredictorInput,
) -> Vec<f64> {
    let probability = 0.5 * probability_scaler.standardize(input.probability);
    // Dividing by this gives the whole embedding a length of about 1, whatever the encoder's size.
    let norm = (embedding_scalers.len() as f64).sqrt();
    let embedding = embedding_scalers
        .iter()
        .zip(&input.embedding)
        .map(|(scaler, &value)| scaler.standardize(value.into()) / norm);
    let products = embedding.clone().map(|value| value * probability);
    embedding.chain(products).chain([probability]).collect()
}

/// One question that the predictor is fitted to.
pub struct BenefitExample {
    pub input: PredictorInput,
    /// The score that a search added.
    pub benefit: f64,
    /// Its fold in cross-validation.
    pub fold: usize,
}

impl BenefitPredictor {
    /// Fits the regression with the penalty that does best in cross-validation. Also returns the
    /// result of each penalty, best first.
    pub fn fit(examples: &[BenefitExample]) -> (Self, Vec<RidgePenaltyScore>) {
        let inputs = || examples.iter().map(|example| &example.input);
        let first_input = &examples[0].input;
        let embedding_scalers: Vec<StandardScaler> = (0..first_input.embedding.len())
            .map(|index| StandardScaler::fit(inputs().map(|input| input.embedding[index].into())))
            .collect();
        let probability_scaler = StandardScaler::fit(inputs().map(|input| input.probability));
        let observations: Vec<RidgeObservation> = examples
            .iter()
            .map(|BenefitExample { input, benefit, fold }| RidgeObservation {
                features: make_features(&embedding_scalers, probability_scaler, input),
                target: *benefit,
                fold: *fold,
            })
            .collect();
        let mut trials = cross_validate(&observations);
        trials.sort_by(|a, b| a.rmse.total_cmp(&b.rmse));
        let all_observations: Vec<&RidgeObservation> = observations.iter().collect();
        let ridge = RidgeRegression::fit(&all_observations, trials[0].penalty);
        (Self { embedding_scalers, probability_scaler, ridge }, trials)
    }

    /// Predicts what a search would add to the answer's score.
    pub fn predict(&self, input: &PredictorInput) -> f64 {
        self.ridge.predict(&make_features(&self.embedding_scalers, self.probability_scaler, input))
    }

    pub fn read(files: &ModelFiles) -> Result<Self> {
        serde_json::from_value(files.json(FILE_NAME)?).context(FILE_NAME)
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        Ok(fs_err::write(folder.join(FILE_NAME), serde_json::to_vec(self)?)?)
    }
}
