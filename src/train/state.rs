//! Holds what a training loop needs to resume from a checkpoint.
//!
//! No random number generator is saved, because all randomness is derived from the step's number.

use anyhow::Result;

use crate::model::safetensors::Tensors;

/// The tensors of a checkpoint, each named `part/name`, such as `optimiser/steps`.
///
/// These names are a stored format: renaming one breaks the checkpoints that users already have.
#[derive(Default)]
pub struct TrainingState(pub Tensors);

/// Where an earlier run of a training loop stopped.
pub struct ResumePoint {
    /// The number of steps, or of epochs, that it finished.
    pub finished: usize,
    pub state: TrainingState,
}

/// Builds the present state. It is a function because most steps save no checkpoint.
pub type SnapshotFn<'a> = &'a dyn Fn() -> Result<TrainingState>;

impl TrainingState {
    /// Adds `tensors` under the prefix `part/`.
    pub fn with_part(mut self, part: &str, tensors: Tensors) -> Self {
        self.0.extend(tensors.into_iter().map(|(name, tensor)| (format!("{part}/{name}"), tensor)));
        self
    }

    /// Removes the tensors under the prefix `part/`, and returns them without it.
    pub fn take_part(&mut self, part: &str) -> Tensors {
        let prefix = format!("{part}/");
        let taken = self.0.extract_if(.., |name, _| name.starts_with(&prefix));
        taken.map(|(name, tensor)| (name[prefix.len()..].to_owned(), tensor)).collect()
    }
}
