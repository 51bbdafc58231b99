//! A wish to stop, and the work that must be put in order first.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};

pub const INTERRUPTED: &str = "interrupted";

#[derive(Default)]
pub struct Interrupt {
    /// Whether a person asked for it.
    request: OnceLock<bool>,
    unsaved: AtomicUsize,
    jobs: AtomicUsize,
}

/// While one exists, an interrupted process does not leave.
pub struct Delay<'a>(&'a AtomicUsize);

impl Interrupt {
    /// Returns what remains to be done before leaving.
    pub fn request(&self, is_by_hand: bool) -> Option<&'static str> {
        let [unsaved, jobs] =
            [&self.unsaved, &self.jobs].map(|count| count.load(Ordering::SeqCst) > 0);
        let _ = self.request.set(is_by_hand);
        let for_jobs = if is_by_hand { "cancelling its jobs" } else { "leaving its jobs to run" };
        jobs.then_some(for_jobs).or(unsaved.then_some("saving a checkpoint"))
    }

    pub fn is_requested(&self) -> bool {
        self.request.get().is_some()
    }

    /// Ctrl-C ends the experiment, whereas a login node that shuts down ends only this process.
    pub fn cancels_jobs(&self) -> bool {
        self.request.get() == Some(&true)
    }

    pub fn must_wait(&self) -> bool {
        self.unsaved.load(Ordering::SeqCst) + self.jobs.load(Ordering::SeqCst) > 0
    }

    pub(super) fn delay_to_save(&self) -> Delay<'_> {
        Delay::new(&self.unsaved)
    }

    pub(super) fn delay_for_job(&self) -> Delay<'_> {
        Delay::new(&self.jobs)
    }
}

impl<'a> Delay<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::SeqCst);
        Self(count)
    }
}

impl Drop for Delay<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::SeqCst);
    }
}
