//! Describes a stage's outcome for the journal of a run, which `tunegraph runs` reads.

use crate::engine::Engine;
use crate::engine::key::{SOURCE_PREFIX, version_in};
use crate::engine::outcome::StageOutcome;
use crate::store::runs::RunStageEntry;
use crate::store::{Hash, StageRecord};

impl Engine<'_> {
    /// Builds the journal's entry for one stage. It holds no secrets.
    pub fn journal_entry(&self, index: usize, outcome: &StageOutcome) -> RunStageEntry {
        let stage = &self.workflow.stages[index];
        let record = outcome.record.as_deref();
        let inputs = stage
            .inputs
            .iter()
            .filter(|(_, edges)| !edges.is_empty())
            .map(|(&port, edges)| {
                (port.to_owned(), edges.iter().map(|edge| edge.name.clone()).collect())
            })
            .collect();
        let sources = record
            .iter()
            .flat_map(|record| &record.facts)
            .filter_map(|(name, fact)| {
                let source = name.strip_prefix(SOURCE_PREFIX)?;
                Some((source.to_owned(), Hash::try_from(fact.value.clone()).ok()?))
            })
            .collect();
        RunStageEntry {
            name: stage.name.clone(),
            op: outcome.op.to_owned(),
            version: record.and_then(|record| version_in(&record.facts)).unwrap_or(stage.version()),
            with: stage.public_parameters(),
            seed: stage.seed(),
            inputs,
            sources,
            key: outcome.key,
            pinned: outcome.pinned,
            status: outcome.status.to_string(),
            reason: outcome.reason.clone(),
            error: outcome.error.clone(),
            seconds: outcome.seconds,
            metrics: outcome.metrics.clone(),
            outputs: record.map(StageRecord::output_hashes).unwrap_or_default(),
        }
    }
}
