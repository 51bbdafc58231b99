//! Keeps a lock file usable after a release has raised the version of an operator, and so changed its keys.
//!
//! A stored result of the earlier version is used as it is. Nothing is ever computed under its key.

use super::active::ActiveLock;
use crate::engine::Engine;
use crate::engine::key::{EarlierKey, KeyedStage, earlier_keys, version_in};
use crate::engine::outcome::StageOutcome;
use crate::engine::source::Source;
use crate::engine::workflow::ResolvedStage;
use crate::store::KeyFacts;

impl ActiveLock {
    /// Returns the lock's key for a stage, if only the operator's version sets it apart from `facts`.
    pub(super) fn earlier_key(
        &self,
        stage: &ResolvedStage,
        facts: &KeyFacts,
    ) -> Option<EarlierKey> {
        let keys = earlier_keys(facts, stage.definition.spec.name, version_in(facts)?);
        keys.into_iter().find(|earlier| self.stage_with_key(earlier.key).is_some())
    }
}

impl Engine<'_> {
    /// Returns the locked result that an earlier version of the stage's operator made, if it is
    /// stored and this command accepts it.
    pub(in crate::engine) fn find_earlier_version(
        &self,
        keyed: &KeyedStage,
    ) -> Option<StageOutcome> {
        let lock = self.workflow.lock.as_ref()?;
        // Without its sources, a stage cannot be run with the current version.
        let can_run = !keyed.sources.iter().any(Source::is_absent);
        if self.options.needs_current_versions && !lock.is_binding() && can_run {
            return None;
        }
        let earlier = lock.earlier_key(keyed.stage, &keyed.key_inputs.facts)?;
        let mut outcome = self.find_cached(keyed.stage, earlier.key)?;
        outcome.notes.push(format!(
            "this is the locked result, from version {} of `{}`; a run without --locked computes it with version {}",
            earlier.version,
            outcome.op,
            keyed.version()
        ));
        Some(outcome)
    }

    /// Returns a note for a stage that ran under `--locked` with a later version than the lock's.
    pub(in crate::engine) fn later_version_note(&self, keyed: &KeyedStage) -> Option<String> {
        let lock = self.workflow.binding_lock()?;
        let earlier = lock.earlier_key(keyed.stage, &keyed.key_inputs.facts)?;
        Some(format!(
            "it was locked with version {} of `{}`, and this result is from version {}, so it may differ",
            earlier.version,
            keyed.stage.definition.spec.name,
            keyed.version()
        ))
    }
}
