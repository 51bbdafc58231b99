//! Estimates how far an answer can be trusted, for `qa.confidence` and `qa.system`.
//!
//! `config` has the parameters that a user sets, and `gate` computes confidences from them.

mod config;
mod gate;
mod prior;
mod sentiment;
mod uncertainty;

pub use self::config::ConfidenceConfig;
pub use self::gate::{ConfidenceAssessment, ConfidenceGate};

/// The gold answer, its grade, and the columns in which datasets and operators repeat them. A gate
/// must not see these. A prompt that reads the evaluator's own comment uses `grading::GOLD_COLUMNS`.
pub const GOLD_COLUMNS: [&str; 7] =
    ["answer", "score", "correct", "correct_answer", "A", "comment", "trace"];
