//! One sitting of a training stage: its log so far, and its checkpoints.

use std::time::Instant;

use candle_core::{Device, Tensor};

use crate::engine::Checkpointer;
use crate::model::safetensors;
use crate::ops::prelude::*;
use crate::statistics::mean;
use crate::train::state::{Resume, Snapshot, TrainingState};

const HISTORY: &str = "history";

/// What the steps so far add to the stage's outputs and metrics.
#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub log: Vec<Row>,
    pub rollouts: Vec<Row>,
    pub tokens: usize,
    pub seconds: f64,
}

pub struct TrainingRun<'a> {
    checkpoints: Checkpointer<'a>,
    last_step: Instant,
    pub history: History,
}

impl History {
    pub fn rate(&self) -> f64 {
        self.tokens as f64 / self.seconds
    }

    /// Over the first tenth of the log, and over the last.
    pub fn at_ends(&self, column: &str) -> [f64; 2] {
        let tenth = self.log.len().div_ceil(10);
        let value = |line: &Row| line[column].as_f64().unwrap_or(f64::NAN);
        [&self.log[..tenth], &self.log[self.log.len() - tenth..]]
            .map(|lines| mean(lines.iter().map(value)))
    }
}

impl<'a> TrainingRun<'a> {
    /// Goes on from the last checkpoint, if there is one.
    pub fn begin(job: &'a Job, unit: &str) -> Result<(Self, Resume)> {
        let (checkpoints, mut history, mut resume) = (job.checkpoints(), History::default(), None);
        if let Some(path) = checkpoints.last() {
            let mut tensors = candle_core::safetensors::load(path, &Device::Cpu)?;
            let json =
                tensors.remove(HISTORY).context("the checkpoint has no log")?.to_vec1::<u8>()?;
            history = serde_json::from_slice(&json)?;
            job.info(&format!("going on after {unit} {}", history.log.len()));
            resume = Some((history.log.len(), TrainingState(tensors.into_iter().collect())));
        }
        Ok((Self { checkpoints, last_step: Instant::now(), history }, resume))
    }

    pub fn step(&mut self, line: &impl Serialize, tokens: usize, snapshot: Snapshot) -> Result<()> {
        let history = &mut self.history;
        history.log.push(to_row(line)?);
        history.tokens += tokens;
        history.seconds +=
            std::mem::replace(&mut self.last_step, Instant::now()).elapsed().as_secs_f64();
        self.checkpoints.save_if_due(|path| {
            let (TrainingState(mut tensors), json) = (snapshot()?, serde_json::to_vec(history)?);
            tensors.insert(HISTORY.to_owned(), Tensor::new(json, &Device::Cpu)?);
            safetensors::save(&tensors, path)
        })
    }

    pub fn end(self) -> History {
        self.history
    }
}
