//! Remembers the latest result of each stage, so that a cache miss can be explained against it.

use std::path::Path;

use anyhow::Result;

use crate::engine::Engine;
use crate::engine::key::KeyedStage;
use crate::engine::outcome::StageOutcome;
use crate::engine::workflow::ResolvedStage;
use crate::store::{Hash, StageRecord};

/// The store's namespace for the latest key of each stage of each pipeline.
const HISTORY_NAMESPACE: &str = "history";

/// The result that a stage had when it was last up to date.
pub struct PreviousResult {
    pub key: Hash,
    /// The record, unless it has been deleted since.
    pub record: Option<StageRecord>,
}

impl Engine<'_> {
    /// Returns the stage's latest result in this pipeline, or else in a pipeline that this one extends.
    pub(in crate::engine) fn previous_result(
        &self,
        stage: &ResolvedStage,
    ) -> Option<PreviousResult> {
        let key = self.pipeline_ids.iter().find_map(|pipeline| {
            self.store.get_json(HISTORY_NAMESPACE, history_name(pipeline, stage))
        })?;
        let record = self.store.record(key).or_else(|| {
            let (_remote, record) = self.remote_cache.lazy_result(key)?;
            Some(record)
        });
        Some(PreviousResult { key, record })
    }

    /// Explains why a stage that was not found in the cache has to run.
    pub(in crate::engine) fn reason_to_run(&self, keyed: &KeyedStage) -> String {
        let previous = self.previous_result(keyed.stage);
        let had_this_key = previous.as_ref().is_some_and(|previous| previous.key == keyed.key);
        let reason = if self.is_forced(keyed.index) {
            "forced".to_owned()
        } else if had_this_key || self.store.record(keyed.key).is_some() {
            "its stored result is missing or damaged".to_owned()
        } else if let Some(record) = previous.and_then(|previous| previous.record) {
            keyed.key_inputs.explain_changes(&record.facts)
        } else {
            "not run before".to_owned()
        };
        let can_resume = self.store.partial_work(keyed.key).can_resume(self.is_forced(keyed.index));
        if can_resume { format!("{reason}; it goes on from where it stopped") } else { reason }
    }

    /// Records `outcome` as the stage's latest result, and links it under `latest` in the cache. A
    /// failure is only reported, since the result itself is still good.
    pub fn mark_latest(&self, stage: &ResolvedStage, outcome: &StageOutcome) {
        if let Err(error) = self.try_mark_latest(stage, outcome) {
            self.observer
                .info(&stage.name, &format!("could not link it under `latest`: {error:#}"));
        }
    }

    fn try_mark_latest(&self, stage: &ResolvedStage, outcome: &StageOutcome) -> Result<()> {
        let Some(record) = &outcome.record else { return Ok(()) };
        let name = history_name(&self.pipeline_ids[0], stage);
        if self.store.get_json(HISTORY_NAMESPACE, name) != outcome.key {
            self.store.put_json(HISTORY_NAMESPACE, name, &outcome.key)?;
        }
        let pipeline =
            self.workflow.pipeline.path().file_stem().unwrap_or_default().to_string_lossy();
        let external_path = |hash| self.known_sources.get(hash)?.external_path();
        self.store.link_latest(&pipeline, &stage.name, record, external_path)
    }
}

fn history_name(pipeline: &Path, stage: &ResolvedStage) -> Hash {
    Hash::of_parts([pipeline.as_os_str().as_encoded_bytes(), stage.name.as_bytes()])
}
