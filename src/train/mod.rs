//! Optimisers and training loops.

pub mod adamw;
pub mod learner;
pub mod schedule;
pub mod sft;
#[cfg(test)]
mod tests;
