//! The training loop that SFT and DPO share: epochs over a fixed data set, in shuffled batches.

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use serde::Serialize;

use super::StepMetrics;
use super::schedule::LrScheduler;
use super::state::{ResumePoint, SnapshotFn};
use super::trainable_model::{TrainableModel, count_targets};
use crate::model::network::LoraDropout;
use crate::model::pack::TokenSequence;
use crate::model::safetensors::Tensors;
use crate::random::Seed;

/// The sequences of one row of the data: one for SFT, and the chosen and the rejected for DPO.
pub type RowSequences = Vec<TokenSequence>;

/// A loss on rows of a fixed data set. `sequences` holds the sequences of whole rows, end to end.
pub trait Objective {
    /// Returns the loss, without a backward pass.
    fn loss(&self, learner: &mut TrainableModel, sequences: &[&TokenSequence]) -> Result<f64>;
    /// Returns the loss and its gradients. It does not update the weights.
    fn loss_and_grads(
        &self,
        learner: &mut TrainableModel,
        sequences: &[&TokenSequence],
        dropout: Option<LoraDropout>,
    ) -> Result<StepOutput>;
}

/// What an [`Objective`] computes on one batch.
pub struct StepOutput {
    pub loss: f64,
    /// The gradient of each trained weight, by name.
    pub grads: Tensors,
    pub metrics: StepMetrics,
}

/// The hyperparameters of the loop.
pub struct EpochSettings {
    pub lr_scheduler: LrScheduler,
    pub epochs: usize,
    /// The rows in one optimiser step: the batch size times the gradient accumulation.
    pub rows_per_step: usize,
    pub shuffle: bool,
    /// The rate of LoRA's dropout.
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
    /// This is computed after the last step of each epoch, if there are validation rows.
    pub validation_loss: Option<f64>,
}

impl EpochSettings {
    /// Returns the number of optimiser steps in a whole run on `rows` rows.
    pub fn total_steps(&self, rows: usize) -> usize {
        self.epochs.saturating_mul(rows.div_ceil(self.rows_per_step))
    }
}

/// Trains `learner` on `rows`, which must not be empty, and calls `on_step` after every step.
pub fn train(
    learner: &mut TrainableModel,
    objective: &dyn Objective,
    rows: &[RowSequences],
    validation: &[RowSequences],
    settings: &EpochSettings,
    resume: Option<ResumePoint>,
    on_step: &mut dyn FnMut(&StepLog, SnapshotFn) -> Result<()>,
) -> Result<()> {
    let total_steps = settings.total_steps(rows.len());
    let steps_per_epoch = rows.len().div_ceil(settings.rows_per_step);
    let validation: Vec<&TokenSequence> = validation.iter().flatten().collect();
    let mut steps_done = 0;
    if let Some(ResumePoint { finished: finished_steps, mut state }) = resume {
        learner.restore(&mut state)?;
        steps_done = finished_steps;
    }

    for epoch in steps_done / steps_per_epoch + 1..=settings.epochs {
        let mut order: Vec<&RowSequences> = rows.iter().collect();
        if settings.shuffle {
            order.shuffle(&mut settings.seed.derive("order").at(epoch).rng());
        }
        // A resumed run skips the batches of this epoch that it has already trained on.
        for batch_rows in order.chunks(settings.rows_per_step).skip(steps_done % steps_per_epoch) {
            let step = steps_done + 1;
            let lr = settings.lr_scheduler.lr_at(steps_done, total_steps);
            let seed = settings.seed.derive("dropout").at(step);
            let dropout = (settings.dropout > 0.0)
                .then_some(LoraDropout { rate: settings.dropout as f32, seed });

            let batch: Vec<&TokenSequence> = batch_rows.iter().copied().flatten().collect();
            let StepOutput { loss, grads, metrics } =
                objective.loss_and_grads(learner, &batch, dropout)?;
            ensure!(
                loss.is_finite(),
                "the loss is {loss} at step {step} of {total_steps}; lower `lr`"
            );
            let grad_norm = learner
                .optimiser_step(grads, lr, None)
                .with_context(|| format!("training failed at step {step} of {total_steps}"))?;

            let should_validate = step % steps_per_epoch == 0 && !validation.is_empty();
            let validation_loss =
                if should_validate { Some(objective.loss(learner, &validation)?) } else { None };
            let log = StepLog {
                step,
                epoch,
                loss,
                metrics,
                lr,
                grad_norm,
                tokens: batch.iter().map(|sequence| sequence.tokens.len()).sum(),
                target_tokens: count_targets(&batch),
                validation_loss,
            };
            on_step(&log, &|| learner.state())?;
            steps_done = step;
        }
    }

    // No later step would notice if the last update ruined the weights.
    let first_row: Vec<&TokenSequence> = rows[0].iter().collect();
    let loss = objective.loss(learner, &first_row)?;
    ensure!(
        loss.is_finite(),
        "the loss is {loss} after step {total_steps} of {total_steps}; lower `lr`"
    );
    Ok(())
}
