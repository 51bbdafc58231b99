//! Saves independent results as they finish, so that an interrupted stage does not compute them again.

use std::collections::HashMap;
use std::sync::atomic::Ordering;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::job::Job;
use crate::store::partial::RowLog;

/// An append-only log of results, each known by its index. No result may depend on another.
pub struct ResultLog<'a, T> {
    job: &'a Job<'a>,
    /// The log's file, or `None` if the job saves nothing or a write has failed.
    file: Option<RowLog>,
    /// The results that an earlier run finished.
    pub finished: HashMap<usize, T>,
}

impl Job<'_> {
    /// Opens the stage's next result log. Logs are told apart by the order in which they are
    /// opened, so that order must be the same in every run.
    pub fn result_log<T: DeserializeOwned>(&self) -> ResultLog<'_, T> {
        let file = self
            .partial
            .filter(|_| !self.is_unlogged.load(Ordering::Relaxed))
            .map(|partial| partial.row_log(self.result_log_count.fetch_add(1, Ordering::Relaxed)));
        let finished = file.iter().flat_map(RowLog::read).collect();
        ResultLog { job: self, file, finished }
    }

    /// Runs `work` with result logs that neither save nor recall anything, and with no progress shown.
    ///
    /// A training step needs this to call a judge or a reward model. A resumed stage skips steps, so
    /// it would open its logs in another order, and read the results of one step in another.
    pub fn unlogged<T>(&self, work: impl FnOnce() -> T) -> T {
        let was_unlogged = self.is_unlogged.swap(true, Ordering::Relaxed);
        let result = work();
        self.is_unlogged.store(was_unlogged, Ordering::Relaxed);
        result
    }

    /// Computes one result for each item, `chunk_size` items at a time, and logs each chunk. `work`
    /// gets the index of a chunk's first item, and the chunk. Progress is reported in `unit`.
    pub fn in_chunks<I, T: Serialize + DeserializeOwned>(
        &self,
        items: &[I],
        chunk_size: usize,
        unit: &str,
        mut work: impl FnMut(usize, &[I]) -> Result<Vec<T>>,
    ) -> Result<Vec<T>> {
        let mut log = self.result_log::<Vec<T>>();
        let mut results = vec![];
        for chunk in items.chunks(chunk_size) {
            let start = results.len();
            results.extend(log.get_or_compute(start, || work(start, chunk))?);
            self.progress(results.len(), items.len(), unit, "");
        }
        Ok(results)
    }
}

impl<T: Serialize> ResultLog<'_, T> {
    /// Appends results with their indices. If that fails, it tells the user and logs nothing more.
    pub fn add_all<'r>(&mut self, results: impl IntoIterator<Item = (usize, &'r T)>)
    where
        T: 'r,
    {
        let Some(file) = &mut self.file else { return };
        let saved = self.job.verify_sources().and_then(|()| {
            results.into_iter().try_for_each(|(index, result)| file.append(index, result))
        });
        if let Err(error) = saved {
            self.job.report_save_failure(&error);
            self.file = None;
        }
    }

    /// Returns the result that an earlier run logged at `index`, or else computes and logs it.
    pub fn get_or_compute(
        &mut self,
        index: usize,
        compute: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        if let Some(result) = self.finished.remove(&index) {
            return Ok(result);
        }
        let result = compute()?;
        self.add_all([(index, &result)]);
        Ok(result)
    }
}
