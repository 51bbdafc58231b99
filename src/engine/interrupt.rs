//! Graceful shutdown: a request to stop, and the work that must be finished before the process exits.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

/// The error message of a stage that was interrupted. The scheduler recognises it by its text.
pub const INTERRUPTED: &str = "interrupted";

/// The state that the signal handler shares with running stages. Only the first request counts.
#[derive(Default)]
pub struct Interrupt {
    /// This is set once a stop is requested: to true if a person pressed Ctrl-C.
    is_by_user: OnceLock<bool>,
    /// The number of stages that want to save a checkpoint first.
    unsaved_stages: AtomicUsize,
    /// The number of stages that are waiting for a Slurm job.
    cluster_jobs: AtomicUsize,
}

/// An interrupted process does not exit while one of these guards exists.
pub struct ExitGuard<'a>(&'a AtomicUsize);

impl Interrupt {
    /// Asks every stage to stop. Returns a description of what must be done before exiting, if anything.
    pub fn request(&self, is_by_user: bool) -> Option<&'static str> {
        let has_unsaved_stages = self.unsaved_stages.load(Ordering::SeqCst) > 0;
        let has_cluster_jobs = self.cluster_jobs.load(Ordering::SeqCst) > 0;
        let _ = self.is_by_user.set(is_by_user);
        if has_cluster_jobs {
            Some(if is_by_user { "cancelling its jobs" } else { "leaving its jobs to run" })
        } else {
            has_unsaved_stages.then_some("saving a checkpoint")
        }
    }

    pub fn is_requested(&self) -> bool {
        self.is_by_user.get().is_some()
    }

    /// Returns whether Slurm jobs should be cancelled. Ctrl-C ends the experiment, whereas a login
    /// node that shuts down ends only this process.
    pub(super) fn cancels_jobs(&self) -> bool {
        self.is_by_user.get() == Some(&true)
    }

    /// Returns whether any `ExitGuard` still exists.
    pub fn must_wait(&self) -> bool {
        self.unsaved_stages.load(Ordering::SeqCst) + self.cluster_jobs.load(Ordering::SeqCst) > 0
    }

    pub(super) fn delay_exit_for_checkpoint(&self) -> ExitGuard<'_> {
        ExitGuard::new(&self.unsaved_stages)
    }

    pub(super) fn delay_exit_for_cluster_job(&self) -> ExitGuard<'_> {
        ExitGuard::new(&self.cluster_jobs)
    }
}

impl<'a> ExitGuard<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for ExitGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
