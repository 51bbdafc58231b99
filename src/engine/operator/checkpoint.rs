//! Periodic checkpoints, from which an interrupted training stage resumes.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::job::Job;
use crate::engine::interrupt::{ExitGuard, INTERRUPTED};
use crate::store::partial::SavedProgress;

/// The interval between checkpoints is at least this many times as long as saving one took. Saving
/// thus takes at most about 5% of a stage's time, however large the model is.
const MIN_INTERVAL_IN_SAVE_TIMES: u32 = 20;

/// Decides when a stage saves a checkpoint. Checkpoints are stored under the stage's cache key.
///
/// While a checkpointer exists, an interrupted process waits for the next call of `save_if_due`.
pub struct Checkpointer<'a> {
    job: &'a Job<'a>,
    last_saved: Instant,
    interval: Duration,
    _exit_guard: ExitGuard<'a>,
}

impl Job<'_> {
    pub fn checkpointer(&self) -> Checkpointer<'_> {
        Checkpointer {
            job: self,
            _exit_guard: self.options.interrupt.delay_exit_for_checkpoint(),
            last_saved: Instant::now(),
            interval: self.options.checkpoint_every,
        }
    }
}

impl Checkpointer<'_> {
    /// Returns the path of the checkpoint to resume from, if there is one.
    pub fn latest(&self) -> Option<PathBuf> {
        self.job.partial.and_then(SavedProgress::checkpoint)
    }

    /// Calls `write` if a checkpoint is due. After an interrupt, it saves one at once and then
    /// returns an error, which ends the stage.
    pub fn save_if_due(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let job = self.job;
        let start = Instant::now();
        let is_interrupted = job.options.interrupt.is_requested();
        let is_due = is_interrupted || start - self.last_saved >= self.interval;
        if is_due && let Some(partial) = job.partial {
            job.verify_sources()?;
            let draft = job.scratch.join(".checkpoint");
            if let Err(error) = write(&draft).and_then(|()| partial.put_checkpoint(&draft)) {
                let _ = std::fs::remove_file(&draft);
                job.report_save_failure(&error);
            }
            self.last_saved = Instant::now();
            if !self.interval.is_zero() {
                let min_interval = start.elapsed() * MIN_INTERVAL_IN_SAVE_TIMES;
                self.interval = job.options.checkpoint_every.max(min_interval);
            }
        }
        ensure!(!is_interrupted, INTERRUPTED);
        Ok(())
    }
}
