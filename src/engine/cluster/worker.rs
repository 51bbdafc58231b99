//! What happens inside a Slurm job: it runs one stage, and leaves a result or an error in the store.

use std::num::NonZeroUsize;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};

use super::job_spec::{JobSpec, VERSION_MISMATCH};
use crate::engine::Engine;
use crate::engine::interrupt::INTERRUPTED;
use crate::engine::operator::InputRecords;
use crate::engine::outcome::StageStatus;
use crate::engine::run::ResourcePool;
use crate::store::{Hash, Store};

/// The store's namespace for the error messages of failed jobs.
const FAILURES_NAMESPACE: &str = "failures";

impl Engine<'_> {
    /// Runs the stage that `spec` describes. The submitter learns how it went from the record or
    /// the error message that this leaves in the store.
    pub fn run_job_spec(&self, spec: JobSpec, job_id: u64, threads: NonZeroUsize) -> Result<()> {
        self.known_sources.add(&spec.known);
        let records = spec.inputs.into_iter().map(|(index, record)| (index, Arc::new(record)));
        let inputs = InputRecords(records.collect());
        let keyed = self.compute_key_with_sources(
            spec.index,
            &inputs,
            spec.sources,
            self.default_fetch_policy(),
        )?;
        ensure!(keyed.key == spec.key, VERSION_MISMATCH);

        let mut attempt = keyed.stage.outcome(StageStatus::Failed, spec.reason);
        let pool = ResourcePool::new(threads.get(), None, &[]);
        match self.run_locally(&keyed, &inputs, &mut pool.lease(), &mut attempt) {
            Ok(outcome) => {
                self.observer.finished(&outcome);
                Ok(())
            }
            Err(error) => {
                let message = format!("{error:#}");
                // An interrupted job has not failed, since another one can resume its work.
                if message != INTERRUPTED {
                    let name = failure_name(spec.key, job_id);
                    self.store.put_json_durably(FAILURES_NAMESPACE, name, &message)?;
                }
                Err(anyhow!(message))
            }
        }
    }
}

/// Returns the error message that a job left in the store, if it failed.
pub fn reported_failure(store: &Store, key: Hash, job_id: u64) -> Option<String> {
    store.get_json(FAILURES_NAMESPACE, failure_name(key, job_id))
}

fn failure_name(key: Hash, job_id: u64) -> Hash {
    Hash::of_parts([key.to_string(), job_id.to_string()])
}
