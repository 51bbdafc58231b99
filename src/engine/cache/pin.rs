//! Finds the result that a stage's `pin` names. That result stands in for the stage, whatever its
//! inputs and parameters have become.

use anyhow::{Context, Result, bail, ensure};

use crate::engine::Engine;
use crate::engine::outcome::StageOutcome;
use crate::engine::source::FetchPolicy;
use crate::engine::workflow::ResolvedStage;
use crate::store::{Hash, StageRecord};

impl Engine<'_> {
    /// Returns the result whose key starts with `pin`. It is an error if there is none, or if it
    /// does not fit the stage.
    pub(in crate::engine) fn find_pinned(&self, index: usize, pin: &str) -> Result<StageOutcome> {
        let stage = &self.workflow.stages[index];
        let pin = &pin.to_lowercase();
        let not_found = || {
            format!(
                "the cache has no whole result under the pinned key {pin}; correct `pin`, or remove it"
            )
        };
        let key = match self.store.keys_with_prefix(pin)[..] {
            [key] => key,
            [] => self.complete_key_for_remote(pin).with_context(not_found)?,
            _ => bail!("several keys start with {pin}; give `pin` more of the key"),
        };
        let cached = self.find_cached(stage, key);
        // `find_cached` passes over a result with other outputs, which deserves a message of its own.
        let record = cached
            .as_ref()
            .and_then(|cached| cached.record.clone())
            .or_else(|| Some(self.store.complete_record(key)?.into()))
            .with_context(not_found)?;
        ensure!(
            fits_stage(&record, stage),
            "the pinned key {pin} is a result of `{}` that does not fit this stage; correct `pin`, or remove it",
            record.op
        );
        // The result may refer to files that this stage loads. If they are gone, the stage that
        // reads them reports it.
        self.known_sources.add(&self.stage_sources(index, FetchPolicy::Never).unwrap_or_default());

        let mut outcome = cached.with_context(not_found)?;
        outcome.reason = "pinned".to_owned();
        outcome.pinned = true;
        outcome.notes.push(format!(
            "pinned to {pin}: changes to this stage and to its inputs are ignored until `pin` is removed"
        ));
        Ok(outcome)
    }

    /// Returns the full key, since a remote cannot be searched by prefix. Either the lock file has
    /// a key that starts with `pin`, or `pin` is a full key itself.
    fn complete_key_for_remote(&self, pin: &str) -> Option<Hash> {
        let locked_stages = self.workflow.lock.iter().flat_map(|lock| lock.file.stages.values());
        locked_stages
            .filter_map(|stage| stage.key)
            .find(|key| key.to_string().starts_with(pin))
            .or_else(|| pin.to_owned().try_into().ok())
    }
}

/// Returns whether a result is from the stage's operator, and has each of its outputs with the right kind.
fn fits_stage(record: &StageRecord, stage: &ResolvedStage) -> bool {
    record.op == stage.definition.spec.name
        && stage.outputs.iter().all(|output| {
            record.outputs.get(&*output.name).is_some_and(|stored| stored.kind == output.kind.0)
        })
}
