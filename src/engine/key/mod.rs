//! A stage's cache key, and the reason why it changed.
//!
//! Both come from one list of named facts, so they cannot disagree. The facts are stored with each
//! result, to be compared with those of a later run.

mod correction;
mod explain;
mod inputs;
mod version;

use anyhow::Result;

pub use self::inputs::{KeyInputs, SOURCE_PREFIX};
pub use self::version::{EarlierKey, earlier_keys, version_in};
use super::Engine;
use super::operator::InputRecords;
use super::source::{FetchPolicy, Source};
use super::workflow::ResolvedStage;
use crate::store::Hash;

/// A stage whose inputs and sources are known, and with them its cache key.
pub struct KeyedStage<'a> {
    pub index: usize,
    pub stage: &'a ResolvedStage,
    pub sources: Vec<Source>,
    pub key_inputs: KeyInputs,
    pub key: Hash,
}

impl KeyedStage<'_> {
    /// Returns the version of the operator that the key holds.
    pub fn version(&self) -> u32 {
        version_in(&self.key_inputs.facts).unwrap_or(self.stage.version())
    }
}

impl<'a> Engine<'a> {
    /// Resolves a stage's sources, and computes its key.
    pub(super) fn compute_key(
        &self,
        index: usize,
        inputs: &InputRecords,
        fetch: FetchPolicy,
    ) -> Result<KeyedStage<'a>> {
        self.compute_key_with_sources(index, inputs, self.stage_sources(index, fetch)?, fetch)
    }

    /// Computes a stage's key, and remembers its sources for the stages that read its result.
    pub(super) fn compute_key_with_sources(
        &self,
        index: usize,
        inputs: &InputRecords,
        sources: Vec<Source>,
        fetch: FetchPolicy,
    ) -> Result<KeyedStage<'a>> {
        let stage = &self.workflow.stages[index];
        self.known_sources.add(&sources);
        let mut key_inputs = KeyInputs::new(stage, &sources, |edge| inputs.artifact(edge).hash());
        key_inputs.add_metrics(stage, inputs);
        self.apply_correction(index, inputs, fetch, &mut key_inputs)?;
        Ok(KeyedStage { index, stage, sources, key: key_inputs.key(), key_inputs })
    }
}
