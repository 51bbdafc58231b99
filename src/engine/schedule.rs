//! Starts each stage as soon as its inputs are there, with all of them under one budget of threads.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use anyhow::Result;
use rayon::ThreadPoolBuilder;

use super::budget::{BUG, Budget, STOPPED};
use super::execute::Inputs;
use super::interrupt::INTERRUPTED;
use super::{Engine, StageOutcome, StageStatus};
use crate::store::runs::Journal;

/// So many jobs are with Slurm at once, unless `--jobs` says otherwise.
const USUAL_CLUSTER_JOBS: usize = 64;

/// One go through the graph.
struct Pass<'p> {
    budget: Budget,
    /// What the pass before it came to.
    before: &'p [Option<StageOutcome>],
    /// The blobs that were known to be lost when it began.
    losses: usize,
}

impl Engine<'_> {
    /// Runs `targets` with all that they need. Outcomes come in the order of a plan.
    pub fn run(&self, targets: &[usize], journal: &mut Journal) -> Result<Vec<StageOutcome>> {
        self.store.sweep();
        let order = self.workflow.graph.order(targets.iter().copied());
        let mut outcomes = self.pass(&order, &vec![None; self.workflow.stages.len()], journal)?;
        // What a remote promised and did not give must be made, and may then have other bytes.
        while outcomes.iter().flatten().any(|outcome| outcome.has_lost_input) {
            outcomes = self.pass(&order, &outcomes, journal)?;
        }
        let mut outcomes =
            Vec::from_iter(order.into_iter().filter_map(|index| outcomes[index].take()));
        for outcome in &mut outcomes {
            if let Err(error) = self.settle(outcome) {
                self.observer.warn(
                    &outcome.name,
                    &format!("could not keep what the remote gave: {error:#}"),
                );
            }
        }
        Ok(outcomes)
    }

    fn pass(
        &self,
        order: &[usize],
        before: &[Option<StageOutcome>],
        journal: &mut Journal,
    ) -> Result<Vec<Option<StageOutcome>>> {
        let (graph, steps) = (&self.workflow.graph, &self.workflow.stages);
        let threads = self
            .options
            .threads
            .or(std::thread::available_parallelism().ok())
            .map_or(1, NonZeroUsize::get);
        let jobs = self.options.jobs.map(NonZeroUsize::get);
        let budget = Budget::new(threads, jobs, &self.options.gpus);
        let pass = &Pass { budget, before, losses: self.supply.losses() };
        let usual = if self.options.slurm.is_some() { USUAL_CLUSTER_JOBS } else { threads };
        let jobs = jobs.unwrap_or(usual).min(order.len()).max(1);

        // For each stage that is wanted: its turn, and how many of its inputs are still to come.
        let mut waiting: Vec<Option<(usize, usize)>> = vec![None; steps.len()];
        order
            .iter()
            .enumerate()
            .for_each(|(turn, &index)| waiting[index] = Some((turn, graph.inputs(index).count())));
        let is_ready = |&(_, index): &(usize, usize)| graph.inputs(index).next().is_none();
        let mut ready: BTreeMap<usize, usize> =
            order.iter().copied().enumerate().filter(is_ready).collect();
        let mut outcomes: Vec<Option<StageOutcome>> = vec![None; steps.len()];
        let (sender, receiver) = mpsc::channel();

        ThreadPoolBuilder::new().num_threads(jobs).build()?.in_place_scope(|scope| {
            let mut running = 0;
            for _ in order {
                while running < jobs
                    && let Some((_, index)) = ready.pop_first()
                {
                    let (inputs, sender) =
                        (Inputs::gather(self.workflow, index, &outcomes), sender.clone());
                    let settled = pass
                        .settled(index, graph.inputs(index).map(|input| (input, &outcomes[input])))
                        .cloned();
                    scope.spawn(move |_| {
                        drop(sender.send((
                            index,
                            settled.unwrap_or_else(|| self.attempt(index, inputs, pass)),
                        )))
                    });
                    running += 1;
                }
                let (index, outcome) = receiver.recv()?;
                running -= 1;
                journal.add(&self.entry(index, &outcome));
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
        Ok(outcomes)
    }

    fn attempt(&self, index: usize, inputs: Result<Inputs, String>, pass: &Pass) -> StageOutcome {
        let (step, budget) = (&self.workflow.stages[index], &pass.budget);
        let stopped = || StageOutcome::new(step, StageStatus::Skipped, STOPPED);
        let interrupted = || StageOutcome::new(step, StageStatus::Skipped, INTERRUPTED);
        // Held until this stage has been reported, so that the next is reported after it.
        let mut share = budget.share();
        let mut execute = |inputs| self.execute(index, &inputs, &mut share);
        let mut outcome = match inputs {
            Err(missing) => {
                StageOutcome::new(step, StageStatus::Skipped, format!("needs {missing}"))
            }
            Ok(_) if self.options.interrupt.is_requested() => interrupted(),
            Ok(_) if budget.is_closed() => stopped(),
            // The scheduler must hear of every stage, even one that meets a bug.
            Ok(inputs) => catch_unwind(AssertUnwindSafe(|| execute(inputs))).unwrap_or_else(|_| {
                StageOutcome {
                    error: Some(BUG.to_owned()),
                    ..StageOutcome::new(step, StageStatus::Failed, "")
                }
            }),
        };
        if outcome.error.as_deref() == Some(INTERRUPTED) {
            outcome = interrupted();
        }
        if outcome.has_lost_input && self.supply.losses() > pass.losses {
            return StageOutcome {
                has_lost_input: true,
                ..StageOutcome::new(step, StageStatus::Skipped, "")
            };
        }
        outcome.has_lost_input = false;
        if outcome.status == StageStatus::Failed && !self.options.keep_going {
            budget.close();
        }
        if outcome.error.as_deref() == Some(STOPPED) {
            outcome = stopped();
        }
        let is_news = match outcome.status {
            StageStatus::Skipped => {
                !self.options.interrupt.is_requested() && self.supply.losses() == pass.losses
            }
            StageStatus::Cached => !is_same(&pass.before[index], Some(&outcome)),
            _ => true,
        };
        if is_news {
            self.observer.finished(&outcome);
        }
        outcome
    }
}

impl Pass<'_> {
    /// What a stage came to when it ran in the pass before, if its inputs are as they were.
    fn settled<'o>(
        &self,
        index: usize,
        mut inputs: impl Iterator<Item = (usize, &'o Option<StageOutcome>)>,
    ) -> Option<&StageOutcome> {
        let before = self.before[index]
            .as_ref()
            .filter(|before| matches!(before.status, StageStatus::Ran | StageStatus::Failed))?;
        inputs.all(|(input, now)| is_same(&self.before[input], now.as_ref())).then_some(before)
    }
}

fn is_same(before: &Option<StageOutcome>, now: Option<&StageOutcome>) -> bool {
    let [before, now] =
        [before.as_ref(), now].map(|outcome| outcome.and_then(|outcome| outcome.record.as_deref()));
    before
        .zip(now)
        .is_some_and(|(before, now)| before.outputs == now.outputs && before.facts == now.facts)
}
