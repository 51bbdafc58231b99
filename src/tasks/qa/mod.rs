//! The question answering task: its prompts, comments on answers, and the gate that decides when to search.

pub mod benefit;
pub mod benefit_predictor;
pub mod comments;
pub mod confidence;
pub mod prompts;
pub mod threshold;
