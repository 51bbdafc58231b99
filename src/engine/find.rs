//! Whether a stage has a result, here or on a remote, and if not, why not.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;

use super::execute::Keyed;
use super::{Engine, ResolvedStage, StageOutcome, StageStatus};
use crate::store::{Hash, Record};

/// For each stage of each pipeline, the key that it had last: what a change is explained against.
const HISTORY: &str = "history";

impl Engine<'_> {
    pub(super) fn stored(&self, keyed: &Keyed) -> Option<StageOutcome> {
        (!self.options.force.contains(&keyed.index)).then(|| self.find(keyed.step, keyed.key))?
    }

    pub(super) fn find(&self, step: &ResolvedStage, key: Hash) -> Option<StageOutcome> {
        let is_whole = |record: &Record| {
            step.outputs.iter().all(|output| record.outputs.contains_key(&*output.name))
        };
        let locked = self.workflow.locked.as_ref().and_then(|locked| locked.outputs(key));
        let here = self.store.result(key).filter(is_whole);
        // What the lock has is preferred to other bytes that happen to be here.
        let will_do = here
            .as_ref()
            .is_some_and(|record| locked.is_none_or(|outputs| record.output_hashes() == *outputs));
        match (!will_do)
            .then(|| self.supply.result(&step.name, key, locked))
            .flatten()
            .filter(is_whole)
        {
            Some(record) => Some(StageOutcome {
                remote: true,
                ..self.outcome(step, key, StageStatus::Cached, "from the remote", record)
            }),
            None => Some(self.outcome(step, key, StageStatus::Cached, "up to date", here?)),
        }
    }

    /// Makes sure that all of a result is here.
    pub fn bring(&self, outcome: &StageOutcome) -> Result<()> {
        let mut blobs =
            outcome.record.iter().filter(|_| outcome.remote).flat_map(|record| record.blobs());
        blobs.try_for_each(|hash| self.supply.blob(&outcome.name, hash).map(drop))
    }

    /// Stores what a remote gave, and leaves the outcome no path to what has not been fetched.
    pub fn settle(&self, outcome: &mut StageOutcome) -> Result<()> {
        let Some((key, record)) =
            outcome.key.zip(outcome.record.clone()).filter(|_| outcome.remote)
        else {
            return Ok(());
        };
        outcome
            .outputs
            .retain(|name, _| record.outputs[name].blobs().all(|hash| self.store.has_blob(hash)));
        self.supply.keep(key)
    }

    /// What a stage gave when it last ran in this pipeline, or else in one that this extends.
    pub(super) fn last(&self, step: &ResolvedStage) -> Option<(Hash, Option<Record>)> {
        let key = self
            .identities
            .iter()
            .find_map(|pipeline| self.store.recall(HISTORY, history_name(pipeline, step)));
        let key = key?;
        Some((key, self.store.record(key).or_else(|| Some(self.supply.remembered(key)?.1))))
    }

    pub(super) fn reason(&self, keyed: &Keyed) -> String {
        let reason = match self.last(keyed.step) {
            _ if self.options.force.contains(&keyed.index) => "forced".to_owned(),
            last if last.as_ref().is_some_and(|(key, _)| *key == keyed.key)
                || self.store.record(keyed.key).is_some() =>
            {
                "its stored result is missing or damaged".to_owned()
            }
            Some((_, Some(record))) => keyed.recipe.changes(&record.facts),
            _ => "not run before".to_owned(),
        };
        let is_begun = self.store.partial(keyed.key).files().next().is_some();
        if is_begun { format!("{reason}; it goes on from where it stopped") } else { reason }
    }

    pub(super) fn outcome(
        &self,
        step: &ResolvedStage,
        key: Hash,
        status: StageStatus,
        reason: &str,
        record: Record,
    ) -> StageOutcome {
        StageOutcome {
            key: Some(key),
            metrics: record.metrics.clone(),
            outputs: record
                .outputs
                .keys()
                .map(|name| (name.clone(), self.store.view(&record, name)))
                .collect(),
            notes: record.notes.clone(),
            record: Some(Arc::new(record)),
            ..StageOutcome::new(step, status, reason)
        }
    }

    /// Notes that this is the stage's newest result. The result is good even if that fails.
    pub fn name(&self, step: &ResolvedStage, outcome: &StageOutcome) {
        let (stage, history) = (&step.name, history_name(&self.identities[0], step));
        let pipeline =
            self.workflow.pipeline.path().file_stem().unwrap_or_default().to_string_lossy();
        let named = outcome.record.iter().try_for_each(|record| {
            if self.store.recall(HISTORY, history) != outcome.key {
                self.store.remember(HISTORY, history, &outcome.key)?;
            }
            self.store.name(&pipeline, stage, record, |hash| self.known.get(hash)?.outside())
        });
        if let Err(error) = named {
            self.observer.info(stage, &format!("could not link it under `latest`: {error:#}"));
        }
    }
}

fn history_name(pipeline: &Path, step: &ResolvedStage) -> Hash {
    Hash::of_parts([pipeline.as_os_str().as_encoded_bytes(), step.name.as_bytes()])
}
