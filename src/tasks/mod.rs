//! The tasks that a model can be trained and evaluated on, with one folder for each.

pub mod countdown;
pub mod qa;
