//! A reward model: a head on a frozen encoder's last state, fitted to standardised scores.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};

use super::adamw::{self, AdamW, ParamGroup};
use super::head::ScalarHead;
use super::state::{Resume, Snapshot, TrainingState};
use crate::model::Model;
use crate::model::files::{ModelFiles, REWARD_HEAD};
use crate::model::network::Dropout;
use crate::model::pack::Sequence;
use crate::model::safetensors::{self, SafetensorsReader, Tensors};
use crate::model::score::{ScoreOutput, score};
use crate::model::text::prompt::Prompt;
use crate::random::Seed;
use crate::statistics::{mean, regression_fit, variance};

const SCALE: &str = "reward.json";

pub struct RewardModel {
    pub encoder: Model,
    head: ScalarHead,
    scale: Scale,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Scale {
    mean: f64,
    deviation: f64,
    max_length: usize,
}

pub struct Scored {
    pub state: Vec<f32>,
    pub score: f64,
}

pub struct Settings<'a> {
    pub lr: f64,
    pub optimiser: adamw::AdamWConfig,
    pub epochs: usize,
    pub batch_size: usize,
    pub patience: usize,
    pub hidden: &'a [usize],
    pub dropout: f64,
    pub max_length: usize,
    pub seed: Seed,
}

/// One line of the training log. All but `loss` are on the held-out rows, on the data's own scale.
#[derive(Serialize)]
pub struct Epoch {
    pub epoch: usize,
    pub loss: f64,
    pub rmse: f64,
    pub pearson: f64,
    pub r2: f64,
}

pub struct Fitted {
    pub model: RewardModel,
    pub best_epoch: usize,
    /// Of always predicting the training rows' mean.
    pub baseline_rmse: f64,
}

/// The encoder's state at the last token of each prompt and completion.
pub fn states(
    encoder: &Model,
    pairs: &[(&Prompt, &str)],
    max_length: usize,
) -> Result<Vec<Vec<f32>>> {
    let max_length = max_length.min(encoder.config.max_position_embeddings);
    let sequences = pairs.iter().map(|(prompt, completion)| {
        encoder.tokenizer.encode_for_reward(prompt, completion, max_length)
    });
    let sequences: Vec<Sequence> = sequences.collect::<Result<_>>()?;
    let scores =
        score(&*encoder.network, &Vec::from_iter(&sequences), 1.0, ScoreOutput::HiddenStates)?;
    Ok(scores.into_iter().map(|scores| scores.hidden_states).collect())
}

fn joined<'a>(rows: impl IntoIterator<Item = &'a Scored>) -> Vec<f32> {
    rows.into_iter().flat_map(|row| &row.state).copied().collect()
}

/// Stops after `patience` epochs with no better RMSE on `held_out`, and keeps the best epoch.
pub fn train(
    encoder: Model,
    rows: &[Scored],
    held_out: &[Scored],
    settings: &Settings,
    resume: Resume,
    report: &mut dyn FnMut(&Epoch, Snapshot) -> Result<()>,
) -> Result<Fitted> {
    let [scores, actual] =
        [rows, held_out].map(|rows| Vec::from_iter(rows.iter().map(|row| row.score)));
    let scale = Scale {
        mean: mean(scores.iter().copied()),
        deviation: variance(&scores).sqrt(),
        max_length: settings.max_length,
    };
    ensure!(
        scores.iter().any(|&score| score != scores[0]),
        "every training row has the same `score`, so there is nothing to learn"
    );
    let head =
        ScalarHead::new(encoder.config.hidden_size, settings.hidden, settings.seed.derive("head"))?;
    let mut model = RewardModel { encoder, head, scale };
    let mut optimiser = AdamW::new(settings.optimiser);
    let (mut best, mut done) =
        (Best { epoch: 0, rmse: f64::INFINITY, head: model.head.clone() }, 0);
    if let Some((finished, mut state)) = resume {
        model.head.weights = state.take("weights");
        optimiser.restore(state.take("optimiser"))?;
        (best, done) = (Best::restore(state.take("best"))?, finished);
    }

    for epoch in done + 1..=settings.epochs {
        if best.epoch > 0 && epoch - 1 - best.epoch >= settings.patience {
            break;
        }
        let mut order = Vec::from_iter(rows);
        order.shuffle(&mut settings.seed.derive("order").at(epoch).rng());
        let mut errors = vec![];
        for (index, batch) in order.chunks(settings.batch_size).enumerate() {
            let error = |row: usize, predicted: f32| {
                f64::from(predicted) - (batch[row].score - scale.mean) / scale.deviation
            };
            let dropout = Dropout {
                rate: settings.dropout as f32,
                seed: settings.seed.derive("dropout").at(epoch).at(index),
            };
            let slope = |row, predicted| (2.0 * error(row, predicted) / batch.len() as f64) as f32;
            let (predictions, gradients) =
                model.head.gradients(&joined(batch.iter().copied()), Some(dropout), slope)?;
            errors.extend(
                predictions
                    .into_iter()
                    .enumerate()
                    .map(|(row, predicted)| error(row, predicted).powi(2)),
            );
            let group = ParamGroup { weights: &mut model.head.weights, lr: settings.lr };
            optimiser
                .step([group], gradients)
                .with_context(|| format!("training failed in epoch {epoch}"))?;
        }
        let fit = regression_fit(&model.predict(&joined(held_out))?, &actual);
        let line =
            Epoch { epoch, loss: mean(errors), rmse: fit.rmse, pearson: fit.pearson, r2: fit.r2 };
        if line.rmse < best.rmse {
            best = Best { epoch, rmse: line.rmse, head: model.head.clone() };
        }
        report(&line, &|| {
            let state = TrainingState::default().with("weights", model.head.weights.clone());
            Ok(state.with("optimiser", optimiser.state()?).with("best", best.state()?))
        })?;
    }
    ensure!(best.epoch > 0, "the head's predictions are not numbers; lower `lr`");
    let baseline_rmse = regression_fit(&vec![scale.mean; actual.len()], &actual).rmse;
    Ok(Fitted {
        model: RewardModel { head: best.head, ..model },
        best_epoch: best.epoch,
        baseline_rmse,
    })
}

/// The epoch with the least held-out error so far. 0 is none.
struct Best {
    epoch: usize,
    rmse: f64,
    head: ScalarHead,
}

impl Best {
    fn state(&self) -> Result<Tensors> {
        let figures = Tensor::new(&[self.epoch as f64, self.rmse], &Device::Cpu)?;
        Ok(self.head.weights.clone().into_iter().chain([("figures".to_owned(), figures)]).collect())
    }

    fn restore(mut weights: Tensors) -> Result<Self> {
        let figures: Vec<f64> =
            weights.remove("figures").context("no best epoch was saved")?.to_vec1()?;
        Ok(Self { epoch: figures[0] as usize, rmse: figures[1], head: ScalarHead { weights } })
    }
}

impl RewardModel {
    pub fn read(encoder: Model, files: &ModelFiles) -> Result<Self> {
        let weights = SafetensorsReader::open([files.require(REWARD_HEAD)?])?.read_all()?;
        Ok(Self {
            encoder,
            head: ScalarHead { weights },
            scale: serde_json::from_value(files.json(SCALE)?).context(SCALE)?,
        })
    }

    /// Writes what it has beyond its encoder.
    pub fn write(&self, folder: &Path) -> Result<()> {
        fs_err::write(folder.join(SCALE), serde_json::to_vec_pretty(&self.scale)?)?;
        safetensors::save(&self.head.weights, &folder.join(REWARD_HEAD))
    }

    /// On the scale of the scores that it was trained on.
    pub fn score(&self, pairs: &[(&Prompt, &str)]) -> Result<Vec<f64>> {
        // One at a time, since the rounding of candle's product depends on the number of rows.
        let scores = states(&self.encoder, pairs, self.scale.max_length)?
            .into_iter()
            .map(|state| self.predict(&state));
        Ok(scores.collect::<Result<Vec<_>>>()?.concat())
    }

    fn predict(&self, states: &[f32]) -> Result<Vec<f64>> {
        let predictions = self.head.predict(states)?.into_iter();
        Ok(predictions
            .map(|predicted| self.scale.mean + self.scale.deviation * f64::from(predicted))
            .collect())
    }
}
