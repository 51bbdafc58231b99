//! A sampled completion as strategies see it, and the settings that identify it.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};

use crate::model::generate::{Completion, SamplingParams};

/// Identifies one sample of a problem. Strategies that ask for the same sample share it.
#[derive(Clone, Debug, PartialEq)]
pub struct SampleSpec {
    pub sampling: SamplingParams,
    /// Tells apart the samples that have the same settings.
    pub index: usize,
    /// What the model reads after the prompt: its own earlier text and the feedback on that, in turns.
    pub history: Vec<String>,
    /// Whether generation stops at the end of a line.
    pub one_line: bool,
}

/// Equality is total, because no sampling parameter is ever NaN.
impl Eq for SampleSpec {}

impl Hash for SampleSpec {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.index, &self.history).hash(state);
    }
}

/// Every sample that has been generated for one problem.
pub type SampleCache = HashMap<SampleSpec, Sample>;

/// A completion, with what its task has read from it.
pub struct Sample {
    pub completion: Completion,
    /// The answer that was extracted from the completion.
    pub answer: Option<String>,
    /// The answer in a form that is the same for all its spellings. `None` casts no vote.
    pub vote: Option<String>,
    /// Strategies read this through `Trial::verify`, which counts the call.
    pub verification: Verification,
    /// A reward model's score, if a strategy asks for one.
    pub reward: Option<f64>,
}

/// What the verifier says about a sample.
pub struct Verification {
    /// What the verifier was asked. Asking the same again is free. `None` if there was nothing to ask.
    pub query: Option<String>,
    /// What a vote among accepted samples counts, if that is not `Sample::vote`.
    pub answer_key: Option<String>,
    pub score: f64,
    pub is_accepted: bool,
}
