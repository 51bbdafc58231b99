//! The built-in graders, one in each file.

pub mod exact;
pub mod f1;
pub mod reward_model;
