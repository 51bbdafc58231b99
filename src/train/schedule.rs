//! The learning rate over a run.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    Linear,
    Cosine,
    Constant,
}

#[derive(Clone, Copy)]
pub struct LrScheduler {
    pub peak: f64,
    pub schedule: LrSchedule,
    /// The share of the steps over which the rate rises.
    pub warmup: f64,
}

impl LrScheduler {
    /// At `step` of `steps`, counted from 0. No step gets a rate of 0.
    pub fn at(self, step: usize, steps: usize) -> f64 {
        let warmup_steps = (self.warmup * steps as f64).ceil() as usize;
        if step < warmup_steps {
            return self.peak * (step + 1) as f64 / warmup_steps as f64;
        }
        let done = (step - warmup_steps) as f64 / (steps - warmup_steps) as f64;
        let share = match self.schedule {
            LrSchedule::Linear => 1.0 - done,
            LrSchedule::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * done).cos()),
            LrSchedule::Constant => 1.0,
        };
        self.peak * share
    }
}
