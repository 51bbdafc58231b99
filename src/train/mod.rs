//! Optimisers and training loops.

pub mod adamw;
pub mod dpo;
pub mod epochs;
pub mod head;
pub mod learner;
pub mod reward;
pub mod ridge;
pub mod rl;
pub mod schedule;
pub mod sft;
pub mod state;

/// What an algorithm adds to a line of the log.
pub type StepMetrics = indexmap::IndexMap<&'static str, f64>;
