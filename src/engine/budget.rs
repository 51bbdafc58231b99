//! The threads of a run, which its stages take turns with.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use rayon::ThreadPoolBuilder;

use crate::pipeline::Resources;

pub const STOPPED: &str = "another stage failed; --keep-going would run this one";
pub const BUG: &str = "it met a bug in tunegraph; please report the message above";

pub struct Budget {
    free: Mutex<usize>,
    freed: Condvar,
    total: usize,
    /// The threads of a stage that works on a model and does not say how many it wants.
    heavy_share: usize,
    closed: AtomicBool,
}

/// The threads that one stage has taken. Dropping it gives them back.
pub struct Share<'a> {
    budget: &'a Budget,
    held: usize,
}

impl Budget {
    pub fn new(total: usize, heavy_share: usize) -> Self {
        let (free, closed) = (Mutex::new(total), AtomicBool::new(false));
        Self { free, freed: Condvar::new(), total, heavy_share, closed }
    }

    pub fn share(&self) -> Share<'_> {
        Share { budget: self, held: 0 }
    }

    /// Lets no other stage start.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}

impl Share<'_> {
    /// Waits for the stage's threads, and runs `work` on a pool of just those.
    pub fn run<T: Send>(
        &mut self,
        resources: &Resources,
        is_heavy: bool,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let budget = self.budget;
        let usual = if is_heavy { budget.heavy_share } else { 1 };
        let threads = resources.cpus.unwrap_or(usual).min(budget.total);
        let free = budget.free.lock().unwrap_or_else(PoisonError::into_inner);
        let enough = budget.freed.wait_while(free, |free| *free < threads);
        *enough.unwrap_or_else(PoisonError::into_inner) -= threads;
        self.held += threads;
        ensure!(!budget.is_closed(), STOPPED);
        let on_pool = || ThreadPoolBuilder::new().num_threads(threads).build()?.install(work);
        // From a thread of its own: a rayon worker that waits picks up other stages meanwhile.
        std::thread::scope(|scope| scope.spawn(on_pool).join()).map_err(|_| anyhow!(BUG))?
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        *self.budget.free.lock().unwrap_or_else(PoisonError::into_inner) += self.held;
        self.budget.freed.notify_all();
    }
}
