//! Keeps the log of a training stage, and saves and restores its checkpoints.

use std::time::Instant;

use candle_core::{Device, Tensor};
use indexmap::IndexMap;

use crate::engine::{Checkpointer, LiveLog};
use crate::model::safetensors;
use crate::ops::prelude::*;
use crate::statistics::mean;
use crate::train::state::{ResumePoint, SnapshotFn, TrainingState};

/// A checkpoint stores the `TrainingHistory` as the bytes of its JSON, in the tensor with this name.
const HISTORY_TENSOR: &str = "history";

/// Everything that the finished steps contribute to a stage's outputs and metrics. It is saved in each
/// checkpoint, so that a resumed run reports the earlier steps too.
#[derive(Default, Serialize, Deserialize)]
pub struct TrainingHistory {
    /// The log has exactly one row for each finished step.
    pub log: Vec<Row>,
    pub rollouts: Vec<Row>,
    /// The column of each part of an RL reward, in the order in which the parts first appeared.
    #[serde(default)]
    pub part_columns: IndexMap<String, String>,
    pub tokens: usize,
    pub seconds: f64,
}

impl TrainingHistory {
    pub fn tokens_per_second(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }

    /// Returns the mean of a column of the log over the first 10% of the steps, skipping nulls. If
    /// they are all null, it returns the column's first value.
    pub fn initial_mean(&self, column: &str) -> f64 {
        let first_steps = &self.log[..self.tenth_of_steps()];
        mean_or(first_steps, column, numbers(&self.log, column).next())
    }

    /// Returns the mean of a column of the log over the last 10% of the steps, skipping nulls. If
    /// they are all null, it returns the column's last value.
    pub fn final_mean(&self, column: &str) -> f64 {
        let last_steps = &self.log[self.log.len() - self.tenth_of_steps()..];
        mean_or(last_steps, column, numbers(&self.log, column).next_back())
    }

    fn tenth_of_steps(&self) -> usize {
        self.log.len().div_ceil(10)
    }
}

fn numbers(rows: &[Row], column: &str) -> impl DoubleEndedIterator<Item = f64> {
    rows.iter().filter_map(move |row| row.get(column)?.as_f64())
}

/// Returns the mean of the numbers in `column`, or else `fallback`, or else NaN.
fn mean_or(rows: &[Row], column: &str, fallback: Option<f64>) -> f64 {
    let values: Vec<f64> = numbers(rows, column).collect();
    if values.is_empty() { fallback.unwrap_or(f64::NAN) } else { mean(values) }
}

/// A training stage in progress. It records each step, and saves a checkpoint when one is due.
pub struct TrainingRun<'a> {
    live_log: LiveLog,
    checkpointer: Checkpointer<'a>,
    last_step_end: Instant,
    pub history: TrainingHistory,
}

impl<'a> TrainingRun<'a> {
    /// Starts a run, from the stage's last checkpoint if there is one. Also returns the state that the
    /// training loop must resume from. `unit` is the word for a step in messages, such as "epoch".
    pub fn start(job: &'a Job, unit: &str) -> Result<(Self, Option<ResumePoint>)> {
        let checkpointer = job.checkpointer();
        let mut live_log = job.live_log()?;
        let mut history = TrainingHistory::default();
        let mut resume = None;
        if let Some(path) = checkpointer.latest() {
            let mut tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
            let json = tensors.remove(HISTORY_TENSOR).context("the checkpoint has no log")?;
            history = serde_json::from_slice(&json.to_vec1::<u8>()?)?;
            history.log.iter().for_each(|row| live_log.append(row));
            let steps_done = history.log.len();
            job.info(&format!("going on after {unit} {steps_done}"));
            resume = Some(ResumePoint {
                finished: steps_done,
                state: TrainingState(tensors.into_iter().collect()),
            });
        }
        Ok((Self { live_log, checkpointer, last_step_end: Instant::now(), history }, resume))
    }

    /// Adds a finished step to the history. `snapshot` is called only if a checkpoint is due.
    pub fn record_step(
        &mut self,
        log_row: &impl Serialize,
        tokens: usize,
        snapshot: SnapshotFn,
    ) -> Result<()> {
        let history = &mut self.history;
        let row = to_row(log_row)?;
        self.live_log.append(&row);
        history.log.push(row);
        history.tokens += tokens;
        let step_start = std::mem::replace(&mut self.last_step_end, Instant::now());
        history.seconds += step_start.elapsed().as_secs_f64();

        self.checkpointer.save_if_due(|path| {
            let TrainingState(mut tensors) = snapshot()?;
            let json = serde_json::to_vec(history)?;
            tensors.insert(HISTORY_TENSOR.to_owned(), Tensor::new(json, &Device::Cpu)?);
            safetensors::save(&tensors, path)
        })
    }

    pub fn finish(self) -> TrainingHistory {
        self.history
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_means_of_the_first_and_last_tenth_skip_nulls() {
        let has_value = |step: usize| ![2, 30].contains(&step);
        let row = |step: usize| to_row(json!({"reward": has_value(step).then_some(step)})).unwrap();
        let history = TrainingHistory { log: (1..=30).map(row).collect(), ..Default::default() };
        assert_eq!([history.initial_mean("reward"), history.final_mean("reward")], [2.0, 28.5]);
    }
}
