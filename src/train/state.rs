//! All that a training loop needs to go on from a step. Randomness is derived from the step's number,
//! so there is no generator in it.

use anyhow::Result;

use crate::model::safetensors::Tensors;

/// Sets of tensors, each under the name of its part.
#[derive(Default)]
pub struct TrainingState(pub Tensors);

/// How many steps or epochs an earlier run finished, and where that left it.
pub type Resume = Option<(usize, TrainingState)>;

/// Makes the state, which is seldom wanted.
pub type Snapshot<'a> = &'a dyn Fn() -> Result<TrainingState>;

impl TrainingState {
    pub fn with(mut self, part: &str, tensors: Tensors) -> Self {
        self.0.extend(tensors.into_iter().map(|(name, tensor)| (format!("{part}/{name}"), tensor)));
        self
    }

    pub fn take(&mut self, part: &str) -> Tensors {
        let prefix = format!("{part}/");
        let own = self.0.extract_if(.., |name, _| name.starts_with(&prefix));
        own.map(|(name, tensor)| (name[prefix.len()..].to_owned(), tensor)).collect()
    }
}
