//! How an operator keeps its work from being lost: checkpoints for training, and finished pieces for the rest.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Job;
use super::interrupt::{Delay, INTERRUPTED};
use crate::store::partial::{Ledger, Partial};

/// Saving takes at most about this share of a stage's time, however large the model.
const MOST_OVERHEAD: u32 = 20;

/// While one exists, an interrupt waits for the next `offer`.
pub struct Checkpointer<'a> {
    job: &'a Job<'a>,
    saved: Instant,
    between: Duration,
    _delay: Delay<'a>,
}

/// Results that stand alone, each known by its index.
pub struct ResultLog<'a, T> {
    job: &'a Job<'a>,
    ledger: Option<Ledger>,
    /// Those that an earlier run finished.
    pub finished: HashMap<usize, T>,
}

impl Job<'_> {
    pub fn checkpoints(&self) -> Checkpointer<'_> {
        let _delay = self.options.interrupt.delay_to_save();
        Checkpointer {
            job: self,
            saved: Instant::now(),
            between: self.options.checkpoint_every,
            _delay,
        }
    }

    /// Calls are told apart by their order, so that must be the same in every run.
    pub fn result_log<T: DeserializeOwned>(&self) -> ResultLog<'_, T> {
        let ledger = self
            .partial
            .map(|partial| partial.ledger(self.done.ledgers.fetch_add(1, Ordering::Relaxed)));
        ResultLog { job: self, finished: ledger.iter().flat_map(Ledger::read).collect(), ledger }
    }

    /// One result for each item, worked out `size` at a time, with progress in `unit`.
    pub fn in_chunks<I, T: Serialize + DeserializeOwned>(
        &self,
        (items, size, unit): (&[I], usize, &str),
        mut work: impl FnMut(usize, &[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let (mut pieces, mut results) = (self.result_log(), vec![]);
        for chunk in items.chunks(size) {
            let start = results.len();
            results.extend::<Vec<T>>(pieces.get_or(start, || work(start, chunk))?);
            self.progress(results.len(), items.len(), unit, "");
        }
        Ok(results)
    }

    /// Losing a safeguard is no reason to lose the work that it guards.
    fn could_not_keep(&self, error: &anyhow::Error) {
        self.info(&format!("could not save its progress, and goes on: {error:#}"));
    }
}

impl Checkpointer<'_> {
    pub fn last(&self) -> Option<PathBuf> {
        self.job.partial.and_then(Partial::checkpoint)
    }

    /// Calls `write` if a checkpoint is due. After an interrupt it then fails, which ends the stage.
    pub fn save_if_due(&mut self, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let (job, start) = (self.job, Instant::now());
        let is_last = job.options.interrupt.is_requested();
        if let Some(partial) = job.partial.filter(|_| is_last || start - self.saved >= self.between)
        {
            job.verify_sources()?;
            let draft = job.scratch.join(".checkpoint");
            if let Err(error) = write(&draft).and_then(|()| partial.put_checkpoint(&draft)) {
                let _ = std::fs::remove_file(&draft);
                job.could_not_keep(&error);
            }
            self.saved = Instant::now();
            if !self.between.is_zero() {
                self.between = job.options.checkpoint_every.max(start.elapsed() * MOST_OVERHEAD);
            }
        }
        ensure!(!is_last, INTERRUPTED);
        Ok(())
    }
}

impl<T: Serialize> ResultLog<'_, T> {
    pub fn add_all<'p>(&mut self, pieces: impl IntoIterator<Item = (usize, &'p T)>)
    where
        T: 'p,
    {
        let Some(ledger) = &mut self.ledger else { return };
        let add = |()| pieces.into_iter().try_for_each(|(index, piece)| ledger.add(index, piece));
        if let Err(error) = self.job.verify_sources().and_then(add) {
            self.job.could_not_keep(&error);
            self.ledger = None;
        }
    }

    pub fn get_or(&mut self, index: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
        self.finished
            .remove(&index)
            .map_or_else(|| work().inspect(|piece| self.add_all([(index, piece)])), Ok)
    }
}
