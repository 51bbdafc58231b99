//! Optimisers and training loops.

pub mod adamw;
pub mod head;
pub mod learner;
pub mod reward;
pub mod rl;
pub mod schedule;
pub mod sft;
pub mod state;
