//! The loop that SFT and DPO share: passes over fixed rows, in shuffled steps.

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use serde::Serialize;

use super::StepMetrics;
use super::learner::{TrainableModel, count_targets};
use super::schedule::LrScheduler;
use super::state::{Resume, Snapshot};
use crate::model::network::Dropout;
use crate::model::pack::Sequence;
use crate::model::safetensors::Tensors;
use crate::random::Seed;

/// What one row gives: one for SFT, and two for DPO.
pub type Sequences = Vec<Sequence>;

/// Both methods take the sequences of some rows, end to end.
pub trait Objective {
    fn loss(&self, learner: &mut TrainableModel, sequences: &[&Sequence]) -> Result<f64>;
    fn gradients(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&Sequence],
        dropout: Option<Dropout>,
    ) -> Result<StepOutput>;
}

pub struct StepOutput {
    pub loss: f64,
    pub gradients: Tensors,
    pub metrics: StepMetrics,
}

pub struct EpochSettings {
    pub rate: LrScheduler,
    pub epochs: usize,
    pub rows_per_step: usize,
    pub shuffle: bool,
    pub dropout: f64,
    pub seed: Seed,
}

/// One line of the training log. Steps and epochs count from 1.
#[derive(Serialize)]
pub struct StepLog {
    pub step: usize,
    pub epoch: usize,
    pub loss: f64,
    #[serde(flatten)]
    pub metrics: StepMetrics,
    pub lr: f64,
    pub grad_norm: f64,
    pub tokens: usize,
    pub target_tokens: usize,
    /// After the last step of each epoch.
    pub validation_loss: Option<f64>,
}

impl EpochSettings {
    pub fn steps(&self, rows: usize) -> usize {
        self.epochs.saturating_mul(rows.div_ceil(self.rows_per_step))
    }
}

pub fn train(
    learner: &mut TrainableModel,
    objective: &dyn Objective,
    rows: &[Sequences],
    validation: &[Sequences],
    settings: &EpochSettings,
    resume: Resume,
    report: &mut dyn FnMut(&StepLog, Snapshot) -> Result<()>,
) -> Result<()> {
    let (steps, mut done) = (settings.steps(rows.len()), 0);
    if let Some((finished, mut state)) = resume {
        learner.restore(&mut state)?;
        done = finished;
    }
    let (validation, per_epoch) =
        (Vec::from_iter(validation.iter().flatten()), rows.len().div_ceil(settings.rows_per_step));
    for epoch in done / per_epoch + 1..=settings.epochs {
        let mut order: Vec<&Sequences> = rows.iter().collect();
        if settings.shuffle {
            order.shuffle(&mut settings.seed.derive("order").at(epoch).rng());
        }
        for window in order.chunks(settings.rows_per_step).skip(done % per_epoch) {
            let (step, lr) = (done + 1, settings.rate.at(done, steps));
            let seed = settings.seed.derive("dropout").at(step);
            let dropout =
                (settings.dropout > 0.0).then_some(Dropout { rate: settings.dropout as f32, seed });

            let window = Vec::from_iter(window.iter().copied().flatten());
            let StepOutput { loss, gradients, metrics: figures } =
                objective.gradients(learner, &window, dropout)?;
            ensure!(loss.is_finite(), "the loss is {loss} at step {step} of {steps}; lower `lr`");
            let grad_norm = learner
                .update(gradients, lr, None)
                .with_context(|| format!("training failed at step {step} of {steps}"))?;

            let is_validated = step % per_epoch == 0 && !validation.is_empty();
            let line = StepLog {
                step,
                epoch,
                loss,
                metrics: figures,
                lr,
                grad_norm,
                tokens: window.iter().map(|row| row.tokens.len()).sum(),
                target_tokens: count_targets(&window),
                validation_loss: is_validated
                    .then(|| objective.loss(learner, &validation))
                    .transpose()?,
            };
            report(&line, &|| learner.state())?;
            done = step;
        }
    }
    // No later step would notice if the last update ruined the weights.
    let loss = objective.loss(learner, &Vec::from_iter(&rows[0]))?;
    ensure!(loss.is_finite(), "the loss is {loss} after step {steps} of {steps}; lower `lr`");
    Ok(())
}
