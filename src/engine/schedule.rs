//! Starts each stage as soon as its inputs are there, with all of them under one budget of threads.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc;

use anyhow::Result;
use rayon::ThreadPoolBuilder;

use super::budget::{BUG, Budget, STOPPED};
use super::execute::Inputs;
use super::resume::INTERRUPTED;
use super::{Engine, Outcome, Status};
use crate::store::runs::Journal;

impl Engine<'_> {
    /// Runs `targets` with all that they need. Outcomes come in the order of a plan.
    pub fn run(&self, targets: &[usize], journal: &mut Journal) -> Result<Vec<Outcome>> {
        self.store.sweep();
        let (graph, steps) = (&self.workflow.graph, &self.workflow.steps);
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
            .for_each(|(turn, &index)| waiting[index] = Some((turn, graph.inputs(index).count())));
        let is_ready = |&(_, index): &(usize, usize)| graph.inputs(index).next().is_none();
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
                        (Inputs::gather(self.workflow, index, &outcomes), sender.clone());
                    scope.spawn(move |_| {
                        drop(sender.send((index, self.attempt(index, inputs, budget))))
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
        Ok(order.into_iter().filter_map(|index| outcomes[index].take()).collect())
    }

    fn attempt(&self, index: usize, inputs: Result<Inputs, String>, budget: &Budget) -> Outcome {
        let step = &self.workflow.steps[index];
        let stopped = || Outcome::new(step, Status::Skipped, STOPPED);
        let interrupted = || Outcome::new(step, Status::Skipped, INTERRUPTED);
        // Held until this stage has been reported, so that the next is reported after it.
        let mut share = budget.share();
        let mut execute = |inputs| self.execute(index, &inputs, &mut share);
        let mut outcome = match inputs {
            Err(missing) => Outcome::new(step, Status::Skipped, format!("needs {missing}")),
            Ok(_) if self.options.interrupt.is_requested() => interrupted(),
            Ok(_) if budget.is_closed() => stopped(),
            // The scheduler must hear of every stage, even one that meets a bug.
            Ok(inputs) => catch_unwind(AssertUnwindSafe(|| execute(inputs))).unwrap_or_else(|_| {
                Outcome { error: Some(BUG.to_owned()), ..Outcome::new(step, Status::Failed, "") }
            }),
        };
        if outcome.error.as_deref() == Some(INTERRUPTED) {
            outcome = interrupted();
        }
        if outcome.status == Status::Failed && !self.options.keep_going {
            budget.close();
        }
        if outcome.error.as_deref() == Some(STOPPED) {
            outcome = stopped();
        }
        if outcome.status != Status::Skipped || !self.options.interrupt.is_requested() {
            self.observer.finished(&outcome);
        }
        outcome
    }
}
