//! Starts each stage as soon as its inputs have results.
//!
//! A run normally takes one pass over the graph. If a blob of a remote result turns out to be lost,
//! the scheduler rewinds, as Bazel does: another pass runs the stage that makes the blob. That
//! stage may now give other bytes, so the keys of the stages after it are computed again.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use anyhow::Result;
use rayon::ThreadPoolBuilder;

use super::resources::{PANICKED, ResourceLease, ResourcePool, STOPPED};
use crate::engine::Engine;
use crate::engine::interrupt::INTERRUPTED;
use crate::engine::operator::InputRecords;
use crate::engine::outcome::{StageOutcome, StageStatus};
use crate::pipeline::graph::DependencyGraph;
use crate::store::runs::RunRecordWriter;

/// This many jobs are submitted to Slurm at once, unless `--jobs` says otherwise.
const DEFAULT_CLUSTER_JOBS: usize = 64;

impl Engine<'_> {
    /// Runs `targets` and all that they need. The outcomes come in the same order as in a plan.
    pub fn run(
        &self,
        targets: &[usize],
        journal: &mut RunRecordWriter,
    ) -> Result<Vec<StageOutcome>> {
        self.store.remove_stale_scratch();
        let order = self.workflow.graph.topological_order(targets.iter().copied());
        let mut by_index = vec![None; self.workflow.stages.len()];
        loop {
            by_index = StageScheduler::new(self, &by_index).run(&order, journal)?;
            if !by_index.iter().flatten().any(|outcome| outcome.has_lost_input) {
                break;
            }
        }
        let mut outcomes: Vec<StageOutcome> =
            order.into_iter().filter_map(|index| by_index[index].take()).collect();
        for outcome in &mut outcomes {
            if let Err(error) = self.save_remote_result(outcome) {
                let warning = format!("could not save the result from the remote: {error:#}");
                self.observer.warn(&outcome.name, &warning);
            }
        }
        Ok(outcomes)
    }
}

/// One pass over the graph, which gives every wanted stage an outcome.
struct StageScheduler<'a> {
    engine: &'a Engine<'a>,
    pool: ResourcePool,
    /// The maximum number of stages that are in progress at once.
    max_running: usize,
    /// The outcomes of the previous pass, by stage index. In the first pass, all are `None`.
    previous: &'a [Option<StageOutcome>],
    /// The number of blobs that were known to be lost when this pass began.
    lost_blobs_at_start: usize,
}

impl<'a> StageScheduler<'a> {
    fn new(engine: &'a Engine<'a>, previous: &'a [Option<StageOutcome>]) -> Self {
        let options = &engine.options;
        let threads = options.threads.or(std::thread::available_parallelism().ok());
        let threads = threads.map_or(1, NonZeroUsize::get);
        let jobs = options.jobs.map(NonZeroUsize::get);
        let default_jobs = if options.slurm.is_some() { DEFAULT_CLUSTER_JOBS } else { threads };
        Self {
            engine,
            pool: ResourcePool::new(threads, jobs, &options.gpus),
            max_running: jobs.unwrap_or(default_jobs),
            previous,
            lost_blobs_at_start: engine.remote_cache.lost_blob_count(),
        }
    }

    /// Runs the stages in `order`, and returns their outcomes by stage index.
    fn run(
        &self,
        order: &[usize],
        journal: &mut RunRecordWriter,
    ) -> Result<Vec<Option<StageOutcome>>> {
        let workflow = self.engine.workflow;
        let workers = self.max_running.min(order.len()).max(1);
        let mut queue = ReadyQueue::new(&workflow.graph, workflow.stages.len(), order);
        let mut outcomes = vec![None; workflow.stages.len()];
        let (sender, receiver) = mpsc::channel();

        ThreadPoolBuilder::new().num_threads(workers).build()?.in_place_scope(|scope| {
            let mut running = 0;
            // Each round starts as many stages as it may, and then waits for one to finish.
            for _ in order {
                while running < workers
                    && let Some(index) = queue.pop()
                {
                    let inputs = workflow.gather_inputs(index, &outcomes);
                    let reused = self.reusable_outcome(index, &outcomes).cloned();
                    let sender = sender.clone();
                    scope.spawn(move |_| {
                        let outcome = reused.unwrap_or_else(|| self.run_and_report(index, inputs));
                        let _ = sender.send((index, outcome));
                    });
                    running += 1;
                }
                let (index, outcome) = receiver.recv()?;
                running -= 1;
                journal.append(&self.engine.journal_entry(index, &outcome));
                outcomes[index] = Some(outcome);
                queue.mark_done(index);
            }
            anyhow::Ok(())
        })?;
        Ok(outcomes)
    }

    /// Returns the outcome of a stage that ran or failed in the previous pass, if its inputs are unchanged.
    fn reusable_outcome(
        &self,
        index: usize,
        outcomes: &[Option<StageOutcome>],
    ) -> Option<&StageOutcome> {
        let previous = self.previous[index].as_ref()?;
        let was_executed = matches!(previous.status, StageStatus::Ran | StageStatus::Failed);
        let is_unchanged = |input: usize| self.has_previous_result(input, outcomes[input].as_ref());
        let mut inputs = self.engine.workflow.graph.dependencies(index);
        (was_executed && inputs.all(is_unchanged)).then_some(previous)
    }

    /// Brings one stage up to date, and tells the observer. `inputs` is an error that names the
    /// inputs that have no result, if there are any.
    fn run_and_report(&self, index: usize, inputs: Result<InputRecords, String>) -> StageOutcome {
        let engine = self.engine;
        let skipped =
            |reason: &str| engine.workflow.stages[index].outcome(StageStatus::Skipped, reason);
        // The lease is held until this stage has been reported, so that the next is reported after it.
        let mut lease = self.pool.lease();
        let mut outcome = match inputs {
            Err(missing) => skipped(&format!("needs {missing}")),
            Ok(_) if engine.options.interrupt.is_requested() => skipped(INTERRUPTED),
            Ok(_) if self.pool.is_closed() => skipped(STOPPED),
            Ok(inputs) => self.execute_catching_panics(index, &inputs, &mut lease),
        };
        if outcome.error.as_deref() == Some(INTERRUPTED) {
            outcome = skipped(INTERRUPTED);
        }
        // Only a newly lost blob leads to another pass, so the passes come to an end.
        if outcome.has_lost_input && self.has_newly_lost_blobs() {
            return StageOutcome { has_lost_input: true, ..skipped("") };
        }
        outcome.has_lost_input = false;
        if outcome.status == StageStatus::Failed && !engine.options.keep_going {
            self.pool.close();
        }
        if outcome.error.as_deref() == Some(STOPPED) {
            outcome = skipped(STOPPED);
        }
        if self.is_worth_reporting(index, &outcome) {
            engine.observer.finished(&outcome);
        }
        outcome
    }

    /// Turns a panic into a failed outcome, since the scheduler waits to hear from every stage.
    fn execute_catching_panics(
        &self,
        index: usize,
        inputs: &InputRecords,
        lease: &mut ResourceLease,
    ) -> StageOutcome {
        let execute = AssertUnwindSafe(|| self.engine.execute(index, inputs, lease));
        catch_unwind(execute).unwrap_or_else(|_| StageOutcome {
            error: Some(PANICKED.to_owned()),
            ..self.engine.workflow.stages[index].outcome(StageStatus::Failed, "")
        })
    }

    /// Returns false for what would only be noise: a stage that is skipped after an interrupt or
    /// before a rewind, and a cached result that the previous pass has already reported.
    fn is_worth_reporting(&self, index: usize, outcome: &StageOutcome) -> bool {
        match outcome.status {
            StageStatus::Skipped => {
                !self.engine.options.interrupt.is_requested() && !self.has_newly_lost_blobs()
            }
            StageStatus::Cached => !self.has_previous_result(index, Some(outcome)),
            _ => true,
        }
    }

    fn has_newly_lost_blobs(&self) -> bool {
        self.engine.remote_cache.lost_blob_count() > self.lost_blobs_at_start
    }

    /// Returns whether `outcome` has a result, and it is the one that the stage had in the previous pass.
    fn has_previous_result(&self, index: usize, outcome: Option<&StageOutcome>) -> bool {
        let before = self.previous[index].as_ref().and_then(|outcome| outcome.record.as_ref());
        let now = outcome.and_then(|outcome| outcome.record.as_ref());
        before
            .zip(now)
            .is_some_and(|(before, now)| before.outputs == now.outputs && before.facts == now.facts)
    }
}

/// Hands out the stages whose inputs have all finished, earliest in the plan's order first.
struct ReadyQueue<'a> {
    graph: &'a DependencyGraph,
    /// By stage index, the state of each stage that is part of the run.
    wanted: Vec<Option<WantedStage>>,
    /// The indices of the stages that may start, by their position in the plan's order.
    ready: BTreeMap<usize, usize>,
}

/// A stage that is part of the run. It is ready once it has no unfinished inputs.
#[derive(Clone)]
struct WantedStage {
    /// The stage's position in the plan's order.
    position: usize,
    unfinished_inputs: usize,
}

impl<'a> ReadyQueue<'a> {
    fn new(graph: &'a DependencyGraph, stage_count: usize, order: &[usize]) -> Self {
        let mut wanted = vec![None; stage_count];
        let mut ready = BTreeMap::new();
        for (position, &index) in order.iter().enumerate() {
            let unfinished_inputs = graph.dependencies(index).count();
            wanted[index] = Some(WantedStage { position, unfinished_inputs });
            if unfinished_inputs == 0 {
                ready.insert(position, index);
            }
        }
        Self { graph, wanted, ready }
    }

    fn pop(&mut self) -> Option<usize> {
        self.ready.pop_first().map(|(_position, index)| index)
    }

    /// Notes that a stage has an outcome, which may make its readers ready.
    fn mark_done(&mut self, index: usize) {
        for reader in self.graph.dependents(index) {
            let Some(stage) = &mut self.wanted[reader] else { continue };
            stage.unfinished_inputs -= 1;
            if stage.unfinished_inputs == 0 {
                self.ready.insert(stage.position, reader);
            }
        }
    }
}
