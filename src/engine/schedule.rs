//! Starts each stage as soon as its inputs are there, with all of them under one budget of threads.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Condvar, Mutex, PoisonError, mpsc};

use anyhow::{Result, anyhow};
use rayon::ThreadPoolBuilder;

use super::execute::Inputs;
use super::{Engine, Outcome, Status};
use crate::pipeline::Resources;

impl Engine<'_> {
    /// Runs `targets` with all that they need. Outcomes come in the order of a plan.
    pub fn run(&self, targets: &[usize]) -> Result<Vec<Outcome>> {
        self.sweep();
        let (graph, steps) = (&self.workflow.pipeline.graph, &self.workflow.steps);
        let order = graph.order(targets.iter().copied());
        let threads = self
            .options
            .threads
            .or(std::thread::available_parallelism().ok())
            .map_or(1, NonZeroUsize::get);
        let jobs = self.options.jobs.map(NonZeroUsize::get);
        let budget = &Budget::new(threads, (threads / jobs.unwrap_or(1)).max(1));
        let jobs = jobs.unwrap_or(threads).min(order.len()).max(1);

        // For each stage that is wanted: its turn, and how many of its inputs are still to come.
        let mut waiting: Vec<Option<(usize, usize)>> = vec![None; steps.len()];
        order
            .iter()
            .enumerate()
            .for_each(|(turn, &index)| waiting[index] = Some((turn, steps[index].wires().count())));
        let is_ready = |&(_, index): &(usize, usize)| steps[index].wires().next().is_none();
        let mut ready: BTreeMap<usize, usize> =
            order.iter().copied().enumerate().filter(is_ready).collect();
        let mut outcomes: Vec<Option<Outcome>> = vec![None; steps.len()];
        let (sender, receiver) = mpsc::channel();

        ThreadPoolBuilder::new().num_threads(jobs).build()?.in_place_scope(|scope| {
            let mut running = 0;
            for _ in &order {
                while running < jobs
                    && let Some((_, index)) = ready.pop_first()
                {
                    let (inputs, sender) =
                        (Inputs::gather(&steps[index], &outcomes), sender.clone());
                    scope.spawn(move |_| {
                        drop(sender.send((index, self.attempt(index, inputs, budget))))
                    });
                    running += 1;
                }
                let (index, outcome) = receiver.recv()?;
                running -= 1;
                self.observer.finished(&outcome);
                outcomes[index] = Some(outcome);
                for reader in graph.readers(index) {
                    if let Some((turn, missing)) = &mut waiting[reader] {
                        *missing -= 1;
                        ready.extend((*missing == 0).then_some((*turn, reader)));
                    }
                }
            }
            anyhow::Ok(())
        })?;
        Ok(order.into_iter().filter_map(|index| outcomes[index].take()).collect())
    }

    fn attempt(&self, index: usize, inputs: Result<Inputs, String>, budget: &Budget) -> Outcome {
        let step = &self.workflow.steps[index];
        let stopped = || Outcome::new(step, Status::Skipped, STOPPED);
        let outcome = match inputs {
            Err(missing) => Outcome::new(step, Status::Skipped, format!("needs {missing}")),
            Ok(_) if budget.closed.load(Ordering::Relaxed) => stopped(),
            // The scheduler must hear of every stage, even one that meets a bug.
            Ok(inputs) => catch_unwind(AssertUnwindSafe(|| self.execute(index, &inputs, budget)))
                .unwrap_or_else(|_| Outcome {
                    error: Some(BUG.to_owned()),
                    ..Outcome::new(step, Status::Failed, "")
                }),
        };
        if outcome.status == Status::Failed && !self.options.keep_going {
            budget.closed.store(true, Ordering::Relaxed);
        }
        if outcome.error.as_deref() == Some(STOPPED) { stopped() } else { outcome }
    }
}

const STOPPED: &str = "another stage failed; --keep-going would run this one";
const BUG: &str = "it met a bug in tunegraph; please report the message above";

pub struct Budget {
    free: Mutex<usize>,
    freed: Condvar,
    total: usize,
    /// The threads of a stage that works on a model and does not say how many it wants.
    heavy_share: usize,
    /// Set once a stage has failed, so that no other starts.
    closed: AtomicBool,
}

impl Budget {
    fn new(total: usize, heavy_share: usize) -> Self {
        Self {
            free: Mutex::new(total),
            freed: Condvar::new(),
            total,
            heavy_share,
            closed: AtomicBool::new(false),
        }
    }

    /// Waits for the stage's share of the threads, and runs `work` on a pool of just those.
    pub fn run<T: Send>(
        &self,
        resources: &Resources,
        is_heavy: bool,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let share =
            resources.cpus.unwrap_or(if is_heavy { self.heavy_share } else { 1 }).min(self.total);
        let free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        *self
            .freed
            .wait_while(free, |free| *free < share)
            .unwrap_or_else(PoisonError::into_inner) -= share;
        let on_pool = || {
            anyhow::ensure!(!self.closed.load(Ordering::Relaxed), STOPPED);
            ThreadPoolBuilder::new().num_threads(share).build()?.install(work)
        };
        // From a thread of its own: a rayon worker that waits picks up other stages meanwhile.
        let result = std::thread::scope(|scope| scope.spawn(on_pool).join());
        *self.free.lock().unwrap_or_else(PoisonError::into_inner) += share;
        self.freed.notify_all();
        result.map_err(|_| anyhow!(BUG))?
    }
}
