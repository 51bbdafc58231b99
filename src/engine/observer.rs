//! How the engine reports on its work. It never prints.

use super::outcome::StageOutcome;

/// Receives the events of a run, from many threads at once. `stage` is a stage's full name.
pub trait Observer: Sync {
    /// Reports that a stage has begun to run, and why it had to.
    fn started(&self, _stage: &str, _reason: &str) {}
    fn progress(&self, _stage: &str, _update: ProgressUpdate) {}
    fn info(&self, _stage: &str, _text: &str) {}
    fn warn(&self, _stage: &str, _text: &str) {}
    /// Reports that a stage ran, was found in the cache, failed or was skipped.
    fn finished(&self, _outcome: &StageOutcome) {}
}

/// The unit type is the observer that ignores every event.
impl Observer for () {}

/// How far a long piece of work has come.
pub struct ProgressUpdate<'a> {
    pub done: u64,
    pub total: Option<u64>,
    /// What is counted, such as `steps` or `bytes`.
    pub unit: &'a str,
    /// Text to show beside the count, such as the loss and the learning rate.
    pub detail: &'a str,
}

impl ProgressUpdate<'_> {
    /// Describes the progress of a download or an upload.
    pub fn bytes(done: u64, total: Option<u64>) -> Self {
        Self { done, total, unit: "bytes", detail: "" }
    }
}
