//! What is asked of a model, and how its answers are judged.

pub mod answers;
pub mod countdown;
pub mod statistics;
