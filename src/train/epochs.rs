//! The training loop that SFT, DPO and distillation share: epochs over a fixed data set, in shuffled batches.

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use serde::Serialize;

use super::StepMetrics;
use super::early_stopping::{EarlyStopping, Keep};
use super::schedule::LrScheduler;
use super::state::{ResumePoint, SnapshotFn};
use super::trainable_model::{TrainableModel, count_targets};
use crate::model::network::LoraDropout;
use crate::model::pack::TokenSequence;
use crate::model::safetensors::Tensors;
use crate::random::Seed;

/// The sequences of one row of the data: one example for SFT, and the chosen and the rejected one
/// for DPO. An example may have several sequences.
pub type RowSequences = Vec<TokenSequence>;

/// A loss on rows of a fixed data set. `sequences` holds the sequences of whole rows, end to end.
pub trait Objective {
    /// Returns the sequences to use in place of the rows' own, if the objective samples them anew.
    fn resample(
        &self,
        _learner: &TrainableModel,
        _sequences: &[&TokenSequence],
        _seed: Seed,
    ) -> Result<Option<Vec<TokenSequence>>> {
        Ok(None)
    }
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
    /// If this is given, it replaces `epochs`.
    pub max_steps: Option<usize>,
    /// The rows in one optimiser step: the batch size times the gradient accumulation.
    pub rows_per_step: usize,
    pub shuffle: bool,
    /// The rate of LoRA's dropout.
    pub dropout: f64,
    /// The steps between two validations. The default is an epoch's.
    pub validate_every: Option<usize>,
    pub keep: Keep,
    /// Training stops after this many validations in a row with no lower loss.
    pub patience: Option<usize>,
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
    /// If there are validation rows, this is computed at each interval and after the last step.
    pub validation_loss: Option<f64>,
}

impl EpochSettings {
    /// Returns the number of optimiser steps in a run on `rows` rows that does not stop early.
    pub fn total_steps(&self, rows: usize) -> usize {
        self.max_steps.unwrap_or(self.epochs.saturating_mul(self.steps_per_epoch(rows)))
    }

    fn steps_per_epoch(&self, rows: usize) -> usize {
        rows.div_ceil(self.rows_per_step)
    }

    /// Yields the row indices of each step after the first `steps_done`, epoch after epoch.
    fn batches(&self, rows: usize, steps_done: usize) -> impl Iterator<Item = Vec<usize>> {
        let steps_per_epoch = self.steps_per_epoch(rows);
        let batches_of_epoch = move |epoch: usize| {
            let mut order: Vec<usize> = (0..rows).collect();
            if self.shuffle {
                order.shuffle(&mut self.seed.derive("order").at(epoch).rng());
            }
            order.chunks(self.rows_per_step).map(<[usize]>::to_vec).collect::<Vec<_>>()
        };
        let first_epoch = steps_done / steps_per_epoch + 1;
        (first_epoch..).flat_map(batches_of_epoch).skip(steps_done % steps_per_epoch)
    }
}

/// Trains `learner` on `rows`, which must not be empty, and calls `on_step` after every step.
///
/// With `Keep::Best`, `learner` ends with the weights of the best step, and that step is returned.
pub fn train(
    learner: &mut TrainableModel,
    objective: &dyn Objective,
    rows: &[RowSequences],
    validation: &[RowSequences],
    settings: &EpochSettings,
    resume: Option<ResumePoint>,
    on_step: &mut dyn FnMut(&StepLog, SnapshotFn) -> Result<()>,
) -> Result<Option<usize>> {
    let total_steps = settings.total_steps(rows.len());
    let steps_per_epoch = settings.steps_per_epoch(rows.len());
    let validate_every = settings.validate_every.unwrap_or(steps_per_epoch);
    let validation: Vec<&TokenSequence> = validation.iter().flatten().collect();
    let mut early_stopping = EarlyStopping::new(settings.keep, settings.patience);
    let mut steps_done = 0;
    if let Some(ResumePoint { finished, mut state }) = resume {
        learner.restore(&mut state)?;
        early_stopping.restore(&mut state)?;
        steps_done = finished;
    }

    for row_indices in settings.batches(rows.len(), steps_done) {
        // This comes first, because a run may resume from the very step at which it ended.
        if steps_done >= total_steps || early_stopping.should_stop() {
            break;
        }
        let step = steps_done + 1;
        let lr = settings.lr_scheduler.lr_at(steps_done, total_steps);
        let seed = settings.seed.derive("dropout").at(step);
        let dropout =
            (settings.dropout > 0.0).then_some(LoraDropout { rate: settings.dropout as f32, seed });

        let batch: Vec<&TokenSequence> = row_indices.iter().flat_map(|&row| &rows[row]).collect();
        let sampled =
            objective.resample(learner, &batch, settings.seed.derive("samples").at(step))?;
        let batch = sampled.as_ref().map_or(batch, Vec::from_iter);
        let StepOutput { loss, grads, metrics } =
            objective.loss_and_grads(learner, &batch, dropout)?;
        ensure!(loss.is_finite(), "the loss is {loss} at step {step} of {total_steps}; lower `lr`");
        let grad_norm = learner
            .optimiser_step(grads, lr, None)
            .with_context(|| format!("training failed at step {step} of {total_steps}"))?;

        let mut validation_loss = None;
        if !validation.is_empty() && (step % validate_every == 0 || step == total_steps) {
            let sampled =
                objective.resample(learner, &validation, settings.seed.derive("validation"))?;
            let sampled: Option<Vec<&TokenSequence>> = sampled.as_ref().map(Vec::from_iter);
            let loss = objective.loss(learner, sampled.as_deref().unwrap_or(&validation))?;
            early_stopping.record(step, loss, learner.weights.tensors())?;
            validation_loss = Some(loss);
        }
        let log = StepLog {
            step,
            epoch: step.div_ceil(steps_per_epoch),
            loss,
            metrics,
            lr,
            grad_norm,
            tokens: batch.iter().map(|sequence| sequence.tokens.len()).sum(),
            target_tokens: count_targets(&batch),
            validation_loss,
        };
        on_step(&log, &|| early_stopping.add_to(learner.state()?))?;
        steps_done = step;
    }

    if let Some(best) = early_stopping.into_best() {
        learner.set_weights(best.weights)?;
        return Ok(Some(best.step));
    }
    // No later step would notice if the last update ruined the weights.
    let first_row: Vec<&TokenSequence> = rows[0].iter().collect();
    let loss = objective.loss(learner, &first_row)?;
    ensure!(
        loss.is_finite(),
        "the loss is {loss} after step {steps_done} of {total_steps}; lower `lr`"
    );
    Ok(None)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::model::tests::{TinyModel, completion_sequence, flat_values, random_tokens};
    use crate::train::rl::tests::tiny_learner;
    use crate::train::schedule::LrSchedule;
    use crate::train::sft::Sft;
    use crate::train::state::TrainingState;

    /// The validation loss after steps 2, 4, 6 and so on. A patience of 2 runs out at step 10.
    const VALIDATION_LOSSES: [f64; 6] = [3.0, 4.0, 2.0, 2.5, 2.2, 1.0];

    /// SFT, whose validation loss is read from `VALIDATION_LOSSES`.
    struct ScriptedSft {
        steps_done: Cell<usize>,
    }

    impl Objective for ScriptedSft {
        fn loss(&self, _: &mut TrainableModel, _: &[&TokenSequence]) -> Result<f64> {
            Ok(VALIDATION_LOSSES[self.steps_done.get() / 2 - 1])
        }

        fn loss_and_grads(
            &self,
            learner: &mut TrainableModel,
            sequences: &[&TokenSequence],
            dropout: Option<LoraDropout>,
        ) -> Result<StepOutput> {
            self.steps_done.set(self.steps_done.get() + 1);
            Sft.loss_and_grads(learner, sequences, dropout)
        }
    }

    struct FinishedRun {
        best_step: Option<usize>,
        weights: Vec<f32>,
        /// The checkpoint after each step that the run took.
        checkpoints: Vec<TrainingState>,
    }

    fn flatten(weights: &Tensors) -> Vec<f32> {
        weights.values().flat_map(flat_values).collect()
    }

    fn run(keep: Keep, resume: Option<ResumePoint>) -> FinishedRun {
        let settings = EpochSettings {
            lr_scheduler: LrScheduler { peak: 1e-2, schedule: LrSchedule::Linear, warmup: 0.0 },
            epochs: 1,
            max_steps: Some(12),
            rows_per_step: 1,
            shuffle: true,
            dropout: 0.1,
            validate_every: Some(2),
            keep,
            patience: Some(2),
            seed: Seed::new(0),
        };
        let rows: Vec<RowSequences> =
            (0..3).map(|seed| vec![completion_sequence(&[1], &random_tokens(seed, 2))]).collect();
        let steps_done = Cell::new(resume.as_ref().map_or(0, |resume| resume.finished));
        let tiny = TinyModel::new("llama");
        let mut learner = tiny_learner(&tiny);
        let mut checkpoints = vec![];
        let mut on_step = |_: &StepLog, snapshot: SnapshotFn| {
            checkpoints.push(snapshot()?);
            Ok(())
        };
        let objective = ScriptedSft { steps_done };
        let best_step =
            train(&mut learner, &objective, &rows, &rows, &settings, resume, &mut on_step).unwrap();
        FinishedRun { best_step, weights: flatten(learner.weights.tensors()), checkpoints }
    }

    #[test]
    fn a_run_stops_early_and_keeps_the_same_weights_from_whichever_step_it_resumes() {
        for (keep, best_step) in [(Keep::Best, Some(6)), (Keep::Last, None)] {
            let whole = run(keep, None);
            assert_eq!((whole.checkpoints.len(), whole.best_step), (10, best_step));
            let mut kept = TrainingState(whole.checkpoints[best_step.unwrap_or(10) - 1].0.clone());
            assert!(whole.weights == flatten(&kept.take_part("weights")));

            for (finished, state) in (1..).zip(whole.checkpoints) {
                let resumed = run(keep, Some(ResumePoint { finished, state }));
                assert_eq!(resumed.checkpoints.len(), 10 - finished);
                assert_eq!(resumed.best_step, best_step);
                assert!(resumed.weights == whole.weights, "after step {finished}");
            }
        }
    }
}
