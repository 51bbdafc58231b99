//! Supervised fine-tuning. A step's loss is the mean over all target tokens of its rows, so how
//! those rows are divided into passes changes nothing.

use anyhow::{Context, Result, ensure};
use rand::seq::SliceRandom;
use serde::Serialize;

use super::learner::{Learner, count_targets, total};
use super::schedule::Rate;
use super::state::{Resume, Snapshot};
use crate::model::checkpoint::Tensors;
use crate::model::network::{Dropout, Loss};
use crate::model::pack::Sequence;
use crate::model::score::{Keep, score};
use crate::random::Seed;

pub struct Settings {
    pub rate: Rate,
    pub epochs: usize,
    pub rows_per_step: usize,
    pub shuffle: bool,
    pub dropout: f64,
    pub seed: Seed,
}

/// One line of the training log. Steps and epochs count from 1.
#[derive(Serialize)]
pub struct Step {
    pub step: usize,
    pub epoch: usize,
    pub loss: f64,
    pub lr: f64,
    pub grad_norm: f64,
    pub tokens: usize,
    pub target_tokens: usize,
    /// After the last step of each epoch.
    pub validation_loss: Option<f64>,
}

impl Settings {
    pub fn steps(&self, rows: usize) -> usize {
        self.epochs.saturating_mul(rows.div_ceil(self.rows_per_step))
    }
}

pub fn train(
    learner: &mut Learner,
    rows: &[Sequence],
    validation: &[Sequence],
    settings: &Settings,
    resume: Resume,
    report: &mut dyn FnMut(&Step, Snapshot) -> Result<()>,
) -> Result<()> {
    let (steps, mut done) = (settings.steps(rows.len()), 0);
    if let Some((finished, mut state)) = resume {
        learner.restore(&mut state)?;
        done = finished;
    }
    let (validation, per_epoch) =
        (Vec::from_iter(validation), rows.len().div_ceil(settings.rows_per_step));
    for epoch in done / per_epoch + 1..=settings.epochs {
        let mut order: Vec<&Sequence> = rows.iter().collect();
        if settings.shuffle {
            order.shuffle(&mut settings.seed.of("order").at(epoch).rng());
        }
        for window in order.chunks(settings.rows_per_step).skip(done % per_epoch) {
            let (step, lr) = (done + 1, settings.rate.at(done, steps));
            let seed = settings.seed.of("dropout").at(step);
            let dropout =
                (settings.dropout > 0.0).then_some(Dropout { rate: settings.dropout as f32, seed });

            let (own_loss, gradients) = gradients(learner, window, dropout)?;
            ensure!(
                own_loss.is_finite(),
                "the loss is {own_loss} at step {step} of {steps}; lower `lr`"
            );
            let grad_norm = learner
                .update(gradients, lr, None)
                .with_context(|| format!("training failed at step {step} of {steps}"))?;

            let is_validated = step % per_epoch == 0 && !validation.is_empty();
            let line = Step {
                step,
                epoch,
                loss: own_loss,
                lr,
                grad_norm,
                tokens: window.iter().map(|row| row.tokens.len()).sum(),
                target_tokens: count_targets(window),
                validation_loss: is_validated.then(|| loss(learner, &validation)).transpose()?,
            };
            report(&line, &|| learner.state())?;
            done = step;
        }
    }
    // No later step would notice if the last update ruined the weights.
    let loss = loss(learner, &[&rows[0]])?;
    ensure!(loss.is_finite(), "the loss is {loss} after step {steps} of {steps}; lower `lr`");
    Ok(())
}

/// The mean loss over all targets of `rows`, and its gradient.
pub fn gradients(
    learner: &Learner,
    rows: &[&Sequence],
    dropout: Option<Dropout>,
) -> Result<(f64, Tensors)> {
    let slope = -1.0 / count_targets(rows) as f64;
    let loss = Loss { temperature: 1.0, slope: &|_, _| slope as f32, whole: None };
    let (log_probs, gradients) = learner.gradients(rows, dropout, loss)?;
    Ok((slope * total(&log_probs.concat()), gradients))
}

fn loss(learner: &Learner, rows: &[&Sequence]) -> Result<f64> {
    let scores = score(&*learner.model.network, rows, 1.0, Keep::LogProbs)?;
    Ok(-scores.iter().map(|scores| total(&scores.log_probs)).sum::<f64>()
        / count_targets(rows) as f64)
}
