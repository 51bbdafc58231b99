//! Optimisers, losses and training loops. Nothing here reads a stage's parameters: `ops/train/` does.
//!
//! - `epochs` is the loop over a fixed data set, with `early_stopping`. Its objectives are `sft`, `dpo` and `distill`.
//! - `rl` is the reinforcement learning loop, with one file for each algorithm.
//! - `reward` and `ridge` fit small models on a frozen model's hidden states.
//! - `trainable_model`, `head`, `adamw`, `losses`, `schedule` and `state` are what those are built from.

pub mod adamw;
pub mod distill;
pub mod dpo;
pub mod early_stopping;
pub mod epochs;
pub mod head;
pub mod losses;
pub mod reward;
pub mod ridge;
pub mod rl;
pub mod schedule;
pub mod sft;
pub mod state;
pub mod trainable_model;

/// The columns that an algorithm adds to one line of the training log, in order.
pub type StepMetrics = indexmap::IndexMap<&'static str, f64>;
