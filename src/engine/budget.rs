//! The threads and the GPUs of a run, which its stages take turns with.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use rayon::ThreadPoolBuilder;

use crate::pipeline::Resources;

pub const STOPPED: &str = "another stage failed; --keep-going would run this one";
pub const BUG: &str = "it met a bug in tunegraph; please report the message above";

pub struct Budget {
    free: Mutex<Free>,
    freed: Condvar,
    total: usize,
    /// The threads of a stage that works on a model and does not say how many it wants.
    heavy_share: usize,
    has_gpus: bool,
    closed: AtomicBool,
}

struct Free {
    threads: usize,
    /// A GPU stands here once for each stage that it may still take.
    gpus: VecDeque<String>,
}

/// The threads that one stage has taken. Dropping it gives them back.
pub struct Share<'a> {
    budget: &'a Budget,
    held: usize,
    gpu: Option<String>,
}

impl Budget {
    /// Stages that work on a model share the threads evenly: `jobs` of them, or else one for each GPU.
    pub fn new(total: usize, jobs: Option<usize>, gpus: &[String]) -> Self {
        let at_once = jobs.unwrap_or(gpus.len()).max(1);
        let free = Free {
            threads: total,
            gpus: gpus.iter().cycle().take(at_once.min(total)).cloned().collect(),
        };
        let (heavy_share, has_gpus) = ((total / at_once).max(1), !gpus.is_empty());
        Self {
            free: Mutex::new(free),
            freed: Condvar::new(),
            total,
            heavy_share,
            has_gpus,
            closed: AtomicBool::new(false),
        }
    }

    pub fn share(&self) -> Share<'_> {
        Share { budget: self, held: 0, gpu: None }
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
    /// Waits for the stage's threads and GPU, and runs `work` on a pool of just those.
    pub fn run<T: Send>(
        &mut self,
        resources: &Resources,
        is_heavy: bool,
        work: impl FnOnce(Option<&str>) -> Result<T> + Send,
    ) -> Result<T> {
        let budget = self.budget;
        let usual = if is_heavy { budget.heavy_share } else { 1 };
        let threads = resources.cpus.unwrap_or(usual).min(budget.total);
        let free = budget.free.lock().unwrap_or_else(PoisonError::into_inner);
        let needs_gpu = is_heavy && budget.has_gpus;
        let enough = budget
            .freed
            .wait_while(free, |free| free.threads < threads || (needs_gpu && free.gpus.is_empty()));
        let mut free = enough.unwrap_or_else(PoisonError::into_inner);
        free.threads -= threads;
        self.held += threads;
        self.gpu = needs_gpu.then(|| free.gpus.pop_front()).flatten();
        drop(free);
        ensure!(!budget.is_closed(), STOPPED);
        let on_pool = || {
            ThreadPoolBuilder::new()
                .num_threads(threads)
                .build()?
                .install(|| work(self.gpu.as_deref()))
        };
        // From a thread of its own: a rayon worker that waits picks up other stages meanwhile.
        std::thread::scope(|scope| scope.spawn(on_pool).join()).map_err(|_| anyhow!(BUG))?
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut free = self.budget.free.lock().unwrap_or_else(PoisonError::into_inner);
        free.threads += self.held;
        free.gpus.extend(self.gpu.take());
        self.budget.freed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn stages_that_are_ready_together_get_a_gpu_each_and_a_trivial_one_gets_none() {
        let budget = Budget::new(8, None, &["a", "b", "c"].map(str::to_owned));
        let (together, busy) = (Barrier::new(3), Mutex::new(vec![]));
        let stage = |gpu: Option<&str>| {
            let gpu = gpu.unwrap().to_owned();
            busy.lock().unwrap().push(gpu.clone());
            together.wait();
            let mut seen = busy.lock().unwrap().clone();
            together.wait();
            busy.lock().unwrap().retain(|other| *other != gpu);
            seen.sort();
            Ok(seen)
        };
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(|| {
                    assert_eq!(
                        budget.share().run(&Resources::default(), true, stage).unwrap(),
                        ["a", "b", "c"]
                    )
                });
            }
        });
        assert!(budget.share().run(&Resources::default(), false, |gpu| Ok(gpu.is_none())).unwrap());
    }
}
