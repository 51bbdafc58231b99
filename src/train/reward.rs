//! Trains, stores and runs a reward model: a head on a frozen encoder's last hidden state.
//!
//! ```text
//! target = (score - mean) / deviation             with the training rows' mean and deviation
//! loss   = mean((head(hidden_state) - target)²)   over a batch's rows
//! reward = mean + deviation * head(hidden_state)
//! ```

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::adamw::{AdamW, AdamWConfig, ParamGroup};
use super::head::{HeadBackwardOutput, ScalarHead};
use super::state::{ResumePoint, SnapshotFn, TrainingState};
use crate::model::Model;
use crate::model::files::{ModelFiles, REWARD_HEAD};
use crate::model::network::LoraDropout;
use crate::model::pack::TokenSequence;
use crate::model::safetensors::{self, SafetensorsReader, Tensors};
use crate::model::score::{WantedScores, score};
use crate::model::text::prompt::Prompt;
use crate::random::Seed;
use crate::statistics::{mean, regression_fit, variance};

pub const REWARD_CONFIG: &str = "reward.json";
/// In a checkpoint, the tensor of this name holds the best epoch's number and RMSE.
const BEST_EPOCH_AND_RMSE: &str = "figures";

/// A model that scores a completion of a prompt.
pub struct RewardModel {
    encoder: Model,
    head: ScalarHead,
    config: RewardConfig,
}

/// The contents of `reward.json`.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct RewardConfig {
    /// The mean of the training scores.
    mean: f64,
    /// The standard deviation of the training scores.
    deviation: f64,
    /// The encoder reads only this many tokens, from the end.
    max_length: usize,
}

/// One row to train on: the encoder's hidden state for it, and the score to predict.
pub struct ScoredHiddenState {
    pub hidden_state: Vec<f32>,
    pub score: f64,
}

/// The hyperparameters for training a reward model's head.
pub struct RewardTrainingSettings<'a> {
    pub lr: f64,
    pub optimiser: AdamWConfig,
    pub epochs: usize,
    pub batch_size: usize,
    /// Training stops after this many epochs with no better held-out RMSE.
    pub patience: usize,
    /// The sizes of the head's hidden layers.
    pub hidden_sizes: &'a [usize],
    pub dropout: f64,
    /// The limit with which the rows were encoded. It is stored with the model.
    pub max_length: usize,
    pub seed: Seed,
}

/// One line of the training log.
///
/// `loss` is on the training rows. The other metrics are on the held-out rows, in the scores' units.
#[derive(Serialize)]
pub struct RewardEpochLog {
    pub epoch: usize,
    pub loss: f64,
    pub rmse: f64,
    pub pearson: f64,
    pub r2: f64,
}

/// A reward model with the head of its best epoch, and how its training went.
pub struct TrainedRewardModel {
    pub model: RewardModel,
    pub best_epoch: usize,
    /// The held-out RMSE of always predicting the training rows' mean.
    pub baseline_rmse: f64,
}

/// The epoch with the least held-out RMSE so far.
struct BestEpoch {
    /// Epochs count from 1, and 0 means that none has had a finite RMSE yet.
    epoch: usize,
    rmse: f64,
    head: ScalarHead,
}

/// Returns the encoder's hidden state at the last token of each prompt with its completion.
pub fn last_hidden_states(
    encoder: &Model,
    pairs: &[(&Prompt, &str)],
    max_length: usize,
) -> Result<Vec<Vec<f32>>> {
    let max_length = max_length.min(encoder.config.max_position_embeddings);
    let mut sequences = vec![];
    for (prompt, completion) in pairs {
        sequences.push(encoder.tokenizer.encode_for_reward(prompt, completion, max_length)?);
    }
    let sequences: Vec<&TokenSequence> = sequences.iter().collect();
    let scores = score(&*encoder.network, &sequences, 1.0, WantedScores::HiddenStates)?;
    Ok(scores.into_iter().map(|scores| scores.hidden_states).collect())
}

fn concat_hidden_states<'a>(rows: impl IntoIterator<Item = &'a ScoredHiddenState>) -> Vec<f32> {
    rows.into_iter().flat_map(|row| &row.hidden_state).copied().collect()
}

/// Trains a head on `rows`, with early stopping on `held_out`, and calls `on_epoch` after each epoch.
pub fn train(
    encoder: Model,
    rows: &[ScoredHiddenState],
    held_out: &[ScoredHiddenState],
    settings: &RewardTrainingSettings,
    resume: Option<ResumePoint>,
    on_epoch: &mut dyn FnMut(&RewardEpochLog, SnapshotFn) -> Result<()>,
) -> Result<TrainedRewardModel> {
    let scores: Vec<f64> = rows.iter().map(|row| row.score).collect();
    let held_out_scores: Vec<f64> = held_out.iter().map(|row| row.score).collect();
    ensure!(
        scores.iter().any(|&score| score != scores[0]),
        "every training row has the same `score`, so there is nothing to learn"
    );
    let config = RewardConfig {
        mean: mean(scores.iter().copied()),
        deviation: variance(&scores).sqrt(),
        max_length: settings.max_length,
    };
    let head = ScalarHead::new(
        encoder.config.hidden_size,
        settings.hidden_sizes,
        settings.seed.derive("head"),
    )?;
    let mut model = RewardModel { encoder, head, config };
    let mut optimiser = AdamW::on_host(settings.optimiser);
    let mut best = BestEpoch { epoch: 0, rmse: f64::INFINITY, head: model.head.clone() };
    let mut epochs_done = 0;
    if let Some(ResumePoint { finished, mut state }) = resume {
        model.head.weights = state.take_part("weights");
        optimiser.restore(state.take_part("optimiser"))?;
        best = BestEpoch::restore(state.take_part("best"))?;
        epochs_done = finished;
    }

    for epoch in epochs_done + 1..=settings.epochs {
        let is_out_of_patience = best.epoch > 0 && epoch - 1 - best.epoch >= settings.patience;
        if is_out_of_patience {
            break;
        }
        let loss = model.train_epoch(&mut optimiser, rows, settings, epoch)?;
        let predictions = model.predict(&concat_hidden_states(held_out))?;
        let fit = regression_fit(&predictions, &held_out_scores);
        if fit.rmse < best.rmse {
            best = BestEpoch { epoch, rmse: fit.rmse, head: model.head.clone() };
        }
        let log = RewardEpochLog { epoch, loss, rmse: fit.rmse, pearson: fit.pearson, r2: fit.r2 };
        on_epoch(&log, &|| {
            Ok(TrainingState::default()
                .with_part("weights", model.head.weights.clone())
                .with_part("optimiser", optimiser.state()?)
                .with_part("best", best.state()?))
        })?;
    }
    ensure!(best.epoch > 0, "the head's predictions are not numbers; lower `lr`");
    let baseline_rmse = regression_fit(&vec![config.mean; held_out.len()], &held_out_scores).rmse;
    let model = RewardModel { head: best.head, ..model };
    Ok(TrainedRewardModel { model, best_epoch: best.epoch, baseline_rmse })
}

impl BestEpoch {
    fn state(&self) -> Result<Tensors> {
        let mut state = self.head.weights.clone();
        let epoch_and_rmse = Tensor::new(&[self.epoch as f64, self.rmse], &Device::Cpu)?;
        state.insert(BEST_EPOCH_AND_RMSE.to_owned(), epoch_and_rmse);
        Ok(state)
    }

    fn restore(mut state: Tensors) -> Result<Self> {
        let epoch_and_rmse: Vec<f64> = state
            .remove(BEST_EPOCH_AND_RMSE)
            .context("the checkpoint has no best epoch")?
            .to_vec1()?;
        let head = ScalarHead { weights: state };
        Ok(Self { epoch: epoch_and_rmse[0] as usize, rmse: epoch_and_rmse[1], head })
    }
}

impl RewardModel {
    /// Reads the head and the config from `files`, to go with an encoder that is already loaded.
    pub fn read(encoder: Model, files: &ModelFiles) -> Result<Self> {
        let weights = SafetensorsReader::open([files.require(REWARD_HEAD)?])?.read_all()?;
        let config = serde_json::from_value(files.json(REWARD_CONFIG)?).context(REWARD_CONFIG)?;
        Ok(Self { encoder, head: ScalarHead { weights }, config })
    }

    /// Writes the head and the config. The encoder's files are left to the caller.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs_err::write(folder.join(REWARD_CONFIG), serde_json::to_vec_pretty(&self.config)?)?;
        safetensors::save(&self.head.weights, &folder.join(REWARD_HEAD))
    }

    /// Returns the reward of each prompt with its completion, in the units of the training scores.
    pub fn score(&self, pairs: &[(&Prompt, &str)]) -> Result<Vec<f64>> {
        let mut rewards = Vec::with_capacity(pairs.len());
        // The head takes one row at a time, since candle's rounding depends on the number of rows.
        for hidden_state in last_hidden_states(&self.encoder, pairs, self.config.max_length)? {
            rewards.extend(self.predict(&hidden_state)?);
        }
        Ok(rewards)
    }

    /// Returns the reward for each row of `hidden_states`, which holds its rows end to end.
    fn predict(&self, hidden_states: &[f32]) -> Result<Vec<f64>> {
        let RewardConfig { mean, deviation, .. } = self.config;
        let standardised = self.head.predict(hidden_states)?;
        Ok(standardised.into_iter().map(|value| mean + deviation * f64::from(value)).collect())
    }

    /// Trains the head on every row once, and returns the mean loss.
    fn train_epoch(
        &mut self,
        optimiser: &mut AdamW,
        rows: &[ScoredHiddenState],
        settings: &RewardTrainingSettings,
        epoch: usize,
    ) -> Result<f64> {
        let config = self.config;
        let mut order: Vec<&ScoredHiddenState> = rows.iter().collect();
        order.shuffle(&mut settings.seed.derive("order").at(epoch).rng());
        let mut squared_errors = vec![];
        for (index, batch) in order.chunks(settings.batch_size).enumerate() {
            let error = |row: usize, prediction: f32| {
                let target = (batch[row].score - config.mean) / config.deviation;
                f64::from(prediction) - target
            };
            let prediction_grad =
                |row, prediction| (2.0 * error(row, prediction) / batch.len() as f64) as f32;
            let dropout = LoraDropout {
                rate: settings.dropout as f32,
                seed: settings.seed.derive("dropout").at(epoch).at(index),
            };
            let hidden_states = concat_hidden_states(batch.iter().copied());
            let HeadBackwardOutput { predictions, grads } =
                self.head.forward_backward(&hidden_states, Some(dropout), prediction_grad)?;
            for (row, prediction) in predictions.into_iter().enumerate() {
                squared_errors.push(error(row, prediction).powi(2));
            }
            let group = ParamGroup { weights: &mut self.head.weights, lr: settings.lr };
            optimiser
                .step([group], grads)
                .with_context(|| format!("training failed in epoch {epoch}"))?;
        }
        Ok(mean(squared_errors))
    }
}
