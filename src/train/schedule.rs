//! Computes the learning rate at each step of a run: a linear warm-up, and then a decay.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// How the learning rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LrSchedule {
    Linear,
    Cosine,
    Constant,
}

/// A learning rate that rises to `peak` during the warm-up, and then follows `schedule`.
#[derive(Clone, Copy)]
pub struct LrScheduler {
    pub peak: f64,
    pub schedule: LrSchedule,
    /// The fraction of the steps over which the rate rises.
    pub warmup: f64,
}

impl LrScheduler {
    /// Returns the rate at `step`, which counts from 0. No step gets a rate of 0.
    pub fn lr_at(self, step: usize, total_steps: usize) -> f64 {
        let warmup_steps = (self.warmup * total_steps as f64).ceil() as usize;
        if step < warmup_steps {
            return self.peak * (step + 1) as f64 / warmup_steps as f64;
        }
        let progress = (step - warmup_steps) as f64 / (total_steps - warmup_steps) as f64;
        let decay = match self.schedule {
            LrSchedule::Linear => 1.0 - progress,
            LrSchedule::Cosine => 0.5 * (1.0 + (std::f64::consts::PI * progress).cos()),
            LrSchedule::Constant => 1.0,
        };
        self.peak * decay
    }
}
