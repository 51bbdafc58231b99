//! Decides whether an operator's `Correction` applies to a stage, by looking into its inputs.

use anyhow::Result;

use super::inputs::{CHECKED_FOR, KeyInputs};
use crate::engine::Engine;
use crate::engine::operator::{InputCheck, InputRecords};
use crate::engine::source::FetchPolicy;
use crate::store::{Artifact, Hash, StoredFile};

/// The store's namespace for the answers of checks.
const CHECKS_NAMESPACE: &str = "checks";

/// One check, with the files of one input that it reads.
struct PendingCheck<'a> {
    check: &'a InputCheck,
    files: Artifact,
}

impl PendingCheck<'_> {
    fn answer_name(&self) -> Hash {
        Hash::of_parts([self.check.name.to_owned(), self.files.hash().to_string()])
    }
}

impl Engine<'_> {
    /// Raises the operator's version in `key_inputs`, if its correction affects an input.
    pub(super) fn apply_correction(
        &self,
        index: usize,
        inputs: &InputRecords,
        fetch: FetchPolicy,
        key_inputs: &mut KeyInputs,
    ) -> Result<()> {
        let stage = &self.workflow.stages[index];
        let Some(correction) =
            stage.correction().filter(|correction| correction.version > stage.version())
        else {
            return Ok(());
        };
        key_inputs.mark_checked(correction.version);
        let mut corrected = key_inputs.clone();
        corrected.set_version(stage.definition.spec.name, correction.version);

        let mut is_affected = false;
        let mut unanswered = vec![];
        for artifact in stage.input_edges().map(|edge| inputs.artifact(edge)) {
            let checks = correction.checks.iter();
            for check in checks.filter(|check| artifact.files.contains_key(check.files[0])) {
                let mut files = artifact.clone();
                files.files.retain(|name, _| check.files.contains(&name.as_str()));
                let pending = PendingCheck { check, files };
                match self.store.get_json::<bool>(CHECKS_NAMESPACE, pending.answer_name()) {
                    Some(answer) => is_affected |= answer,
                    None => unanswered.push(pending),
                }
            }
        }
        let mut files = unanswered.iter().flat_map(|pending| pending.files.files.values());
        if !is_affected && !files.all(|file| self.is_on_this_machine(file)) {
            // A stored result can save fetching the files.
            if self.find_cached(stage, corrected.key()).is_some() {
                is_affected = true;
            } else if self.has_trusted_result(index, key_inputs) {
                return Ok(());
            }
        }
        for pending in &unanswered {
            is_affected = is_affected || self.run_check(index, pending, fetch)?;
        }
        if is_affected {
            *key_inputs = corrected;
        }
        Ok(())
    }

    fn is_on_this_machine(&self, file: &StoredFile) -> bool {
        if !file.external {
            return self.store.has_blob(file.hash);
        }
        let path = self.known_sources.get(file.hash).and_then(|source| source.external_path());
        path.is_some_and(|path| path.exists())
    }

    /// Returns whether a result will be used under the uncorrected key, because a run that checked
    /// its inputs made it, or because a binding lock file names it.
    fn has_trusted_result(&self, index: usize, uncorrected: &KeyInputs) -> bool {
        let key = uncorrected.key();
        let stored = self.find_cached(&self.workflow.stages[index], key);
        let Some(record) = stored.and_then(|outcome| outcome.record) else { return false };
        let lock = self.workflow.lock.as_ref();
        let is_locked = lock.is_some_and(|lock| lock.required_outputs(key).is_some());
        let was_checked = record.facts.get(CHECKED_FOR) == uncorrected.facts.get(CHECKED_FOR);
        !self.is_forced(index) && (was_checked || is_locked)
    }

    fn run_check(&self, index: usize, pending: &PendingCheck, fetch: FetchPolicy) -> Result<bool> {
        let paths = self.source_resolver(index, fetch).locate_artifact(&pending.files)?;
        let answer = (pending.check.is_affected)(paths)?;
        // A plan leaves no trace, and an answer that cannot be stored is only worked out again.
        if fetch != FetchPolicy::Never {
            let _ = self.store.put_json(CHECKS_NAMESPACE, pending.answer_name(), &answer);
        }
        Ok(answer)
    }
}
