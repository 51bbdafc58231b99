//! Looks a key up in the local store, and then on the remote.

use std::sync::Arc;

use anyhow::Result;

use super::remote::matches_lock;
use crate::engine::Engine;
use crate::engine::key::KeyedStage;
use crate::engine::outcome::{StageOutcome, StageStatus};
use crate::engine::workflow::ResolvedStage;
use crate::store::{Hash, StageRecord};

impl Engine<'_> {
    pub(in crate::engine) fn find_cached_unless_forced(
        &self,
        keyed: &KeyedStage,
    ) -> Option<StageOutcome> {
        if self.is_forced(keyed.index) {
            return None;
        }
        let current = || self.find_cached(keyed.stage, keyed.key);
        let earlier = || self.find_earlier_version(keyed);
        let is_binding = self.workflow.binding_lock().is_some();
        let mut outcome =
            if is_binding { earlier().or_else(current) } else { current().or_else(earlier) }?;
        if keyed.key_inputs.differs_in_address(&outcome.record.as_ref()?.facts) {
            outcome.notes.push(
                "results and replies from another URL on this host are reused; if that was another \
                 server, set `server_id`"
                    .to_owned(),
            );
        }
        Some(outcome)
    }

    /// Returns the result under `key`, if one has all of the stage's outputs. The blobs of a remote
    /// result are not fetched yet.
    pub(in crate::engine) fn find_cached(
        &self,
        stage: &ResolvedStage,
        key: Hash,
    ) -> Option<StageOutcome> {
        let has_all_outputs = |record: &StageRecord| {
            stage.outputs.iter().all(|output| record.outputs.contains_key(&*output.name))
        };
        let cached = |reason, record| {
            self.outcome_with_record(stage, key, StageStatus::Cached, reason, record)
        };
        let locked_outputs =
            self.workflow.lock.as_ref().and_then(|lock| lock.required_outputs(key));
        let local = self.store.complete_record(key).filter(has_all_outputs);
        // The bytes that the lock file names are preferred to other bytes that happen to be here.
        let is_local_enough =
            local.as_ref().is_some_and(|record| matches_lock(record, locked_outputs));
        if !is_local_enough
            && let Some(record) = self.remote_cache.find_result(&stage.name, key, locked_outputs)
            && has_all_outputs(&record)
        {
            return Some(StageOutcome { remote: true, ..cached("from the remote", record) });
        }
        Some(cached("up to date", local?))
    }

    /// Fetches every blob of a remote result that is not here yet.
    pub fn fetch_outputs(&self, outcome: &StageOutcome) -> Result<()> {
        if outcome.remote
            && let Some(record) = &outcome.record
        {
            for hash in record.blobs() {
                self.remote_cache.require_blob(&outcome.name, hash)?;
            }
        }
        Ok(())
    }

    /// Saves a remote result in the store for later commands. It also removes from `outcome` the
    /// paths of the outputs that were never fetched.
    pub fn save_remote_result(&self, outcome: &mut StageOutcome) -> Result<()> {
        if outcome.remote
            && let Some(key) = outcome.key
            && let Some(record) = &outcome.record
        {
            outcome.outputs.retain(|name, _| {
                record.outputs[name].blobs().all(|hash| self.store.has_blob(hash))
            });
            let local = self.store.record(key).map(|local| local.output_hashes());
            self.remote_cache.save_result(key)?;
            if local.is_some() && local != self.store.record(key).map(|now| now.output_hashes()) {
                let message =
                    "the result that was here had other bytes, and the remote's has replaced it";
                self.observer.warn(&outcome.name, message);
            }
        }
        Ok(())
    }

    /// Creates the outcome of a stage that has a result.
    pub(in crate::engine) fn outcome_with_record(
        &self,
        stage: &ResolvedStage,
        key: Hash,
        status: StageStatus,
        reason: &str,
        record: StageRecord,
    ) -> StageOutcome {
        let output_names = record.outputs.keys();
        let outputs = output_names
            .map(|name| (name.clone(), self.store.output_path(&record, name)))
            .collect();
        StageOutcome {
            key: Some(key),
            metrics: record.metrics.clone(),
            outputs,
            notes: record.notes.clone(),
            record: Some(Arc::new(record)),
            ..stage.outcome(status, reason)
        }
    }
}
