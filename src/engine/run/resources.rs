//! The threads and GPUs of a run, which its stages take turns with.

use std::collections::VecDeque;
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError};

use anyhow::{Result, anyhow, ensure};
use rayon::ThreadPoolBuilder;

use crate::pipeline::Resources;

/// The error message of a stage that found the pool closed. The scheduler recognises it by its text.
pub const STOPPED: &str = "another stage failed; --keep-going would run this one";
/// The error message of a stage that panicked.
pub const PANICKED: &str = "it hit a bug in tunegraph; please report the message above";

/// The threads and GPUs that all stages of a run share. A stage waits until enough of them are free.
pub struct ResourcePool {
    available: Mutex<AvailableResources>,
    released: Condvar,
    total_threads: usize,
    /// The number of threads for a heavy stage that does not say how many it wants.
    threads_per_heavy_stage: usize,
    has_gpus: bool,
    closed: AtomicBool,
}

/// The part of a `ResourcePool` that no stage holds.
struct AvailableResources {
    threads: usize,
    /// A GPU appears here once for each further stage that may use it.
    gpus: VecDeque<String>,
}

/// What a stage has a use for.
#[derive(Clone, Copy, PartialEq)]
pub enum StageDemand {
    OneThread,
    /// It takes as many threads as a heavy stage if they are free, and does not wait for more than one.
    FreeThreads,
    /// It runs a model, and waits for its share of the threads and for a GPU.
    Heavy,
}

/// The threads and the GPU that one stage holds. Dropping the lease returns them to the pool.
pub struct ResourceLease<'a> {
    pool: &'a ResourcePool,
    threads: usize,
    gpu: Option<String>,
}

impl ResourcePool {
    /// Creates a pool whose threads are split evenly among the heavy stages that run at once. There
    /// are `jobs` of those, or else one for each GPU.
    pub fn new(total_threads: usize, jobs: Option<usize>, gpus: &[String]) -> Self {
        let heavy_stages = jobs.unwrap_or(gpus.len()).max(1);
        let available = AvailableResources {
            threads: total_threads,
            gpus: gpus.iter().cycle().take(heavy_stages.min(total_threads)).cloned().collect(),
        };
        Self {
            available: Mutex::new(available),
            released: Condvar::new(),
            total_threads,
            threads_per_heavy_stage: (total_threads / heavy_stages).max(1),
            has_gpus: !gpus.is_empty(),
            closed: AtomicBool::new(false),
        }
    }

    /// Returns an empty lease, which acquires its resources in `ResourceLease::run`.
    pub fn lease(&self) -> ResourceLease<'_> {
        ResourceLease { pool: self, threads: 0, gpu: None }
    }

    /// Prevents any further stage from starting.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub fn is_closed(&self) -> bool {
        self.closed.load(Ordering::Relaxed)
    }
}

impl ResourceLease<'_> {
    /// Waits for the stage's threads and GPU, and then runs `work` on a thread pool of that size.
    /// `work` is given the name of the GPU, if the stage got one.
    pub fn run<T: Send>(
        &mut self,
        requested: &Resources,
        demand: StageDemand,
        work: impl FnOnce(Option<&str>) -> Result<T> + Send,
    ) -> Result<T> {
        let pool = self.pool;
        let threads = match (requested.cpus, demand) {
            (Some(cpus), _) => cpus.min(pool.total_threads)..=cpus,
            (None, StageDemand::OneThread) => 1..=1,
            (None, StageDemand::FreeThreads) => 1..=pool.threads_per_heavy_stage,
            (None, StageDemand::Heavy) => {
                pool.threads_per_heavy_stage..=pool.threads_per_heavy_stage
            }
        };
        let threads = self.acquire(threads, demand == StageDemand::Heavy && pool.has_gpus);
        ensure!(!pool.is_closed(), STOPPED);
        let run_on_threads = || {
            let thread_pool = ThreadPoolBuilder::new().num_threads(threads).build()?;
            thread_pool.install(|| work(self.gpu.as_deref()))
        };
        // The caller is a rayon worker, which would pick up other stages while it waited in
        // `install`. A plain thread does the waiting instead.
        std::thread::scope(|scope| scope.spawn(run_on_threads).join())
            .map_err(|_| anyhow!(PANICKED))?
    }

    /// Blocks until the resources are free, and takes them. Returns the number of threads.
    fn acquire(&mut self, threads: RangeInclusive<usize>, needs_gpu: bool) -> usize {
        let must_wait = |available: &mut AvailableResources| {
            available.threads < *threads.start() || (needs_gpu && available.gpus.is_empty())
        };
        let guard = self.pool.available.lock().unwrap_or_else(PoisonError::into_inner);
        let mut available =
            self.pool.released.wait_while(guard, must_wait).unwrap_or_else(PoisonError::into_inner);
        let threads = available.threads.min(*threads.end());
        available.threads -= threads;
        self.threads += threads;
        self.gpu = if needs_gpu { available.gpus.pop_front() } else { None };
        threads
    }
}

impl Drop for ResourceLease<'_> {
    fn drop(&mut self) {
        let mut available = self.pool.available.lock().unwrap_or_else(PoisonError::into_inner);
        available.threads += self.threads;
        available.gpus.extend(self.gpu.take());
        self.pool.released.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn stages_that_are_ready_together_get_a_gpu_each_and_a_trivial_one_gets_none() {
        let pool = ResourcePool::new(8, None, &["a", "b", "c"].map(str::to_owned));
        let barrier = Barrier::new(3);
        let busy_gpus = Mutex::new(vec![]);
        let list_busy_gpus = |gpu: Option<&str>| {
            let gpu = gpu.unwrap().to_owned();
            busy_gpus.lock().unwrap().push(gpu.clone());
            barrier.wait();
            let mut seen = busy_gpus.lock().unwrap().clone();
            barrier.wait();
            busy_gpus.lock().unwrap().retain(|other| *other != gpu);
            seen.sort();
            Ok(seen)
        };
        std::thread::scope(|scope| {
            for _ in 0..6 {
                scope.spawn(|| {
                    assert_eq!(
                        pool.lease()
                            .run(&Resources::default(), StageDemand::Heavy, list_busy_gpus)
                            .unwrap(),
                        ["a", "b", "c"]
                    )
                });
            }
        });
        assert!(
            pool.lease()
                .run(&Resources::default(), StageDemand::OneThread, |gpu| Ok(gpu.is_none()))
                .unwrap()
        );
    }
}
