//! What is asked of a model, and how its answers are judged.

pub mod countdown;
pub mod qa;
