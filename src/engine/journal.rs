//! What a run's record says of a stage.

use serde_json::Value;

use super::key::SOURCE;
use super::{Engine, ResolvedStage, StageOutcome};
use crate::services::http::without_secrets;
use crate::store::runs::Entry;
use crate::store::{Hash, Record};

/// Takes the password and the query out of every URL in `value`.
pub fn hide_secrets(value: &mut Value) {
    match value {
        Value::String(text) if text.contains(['@', '?', '#']) => *text = without_secrets(text),
        Value::Array(items) => items.iter_mut().for_each(hide_secrets),
        Value::Object(map) => map.values_mut().for_each(hide_secrets),
        _ => {}
    }
}

impl ResolvedStage {
    /// Its parameters, as they may be stored or shown to others.
    pub fn public_parameters(&self) -> Value {
        let mut parameters = self.parameters.clone();
        hide_secrets(&mut parameters);
        parameters
    }
}

impl Engine<'_> {
    pub fn entry(&self, index: usize, outcome: &StageOutcome) -> Entry {
        let (step, record) = (&self.workflow.stages[index], outcome.record.as_deref());
        let inputs = step.inputs.iter().filter(|(_, wires)| !wires.is_empty());
        let facts = record.iter().flat_map(|record| &record.facts);
        let sources =
            facts.filter(|(name, _)| name.starts_with(SOURCE)).filter_map(|(name, fact)| {
                let hash = Hash::try_from(fact.value.clone()).ok()?;
                Some((name[SOURCE.len()..].to_owned(), hash))
            });
        Entry {
            name: step.name.clone(),
            op: outcome.op.to_owned(),
            version: step.definition.spec.version,
            with: step.public_parameters(),
            seed: step.operator.uses_seed().then_some(step.stage.seed),
            inputs: inputs
                .map(|(port, wires)| {
                    ((*port).to_owned(), wires.iter().map(|wire| wire.name.clone()).collect())
                })
                .collect(),
            sources: sources.collect(),
            key: outcome.key,
            pinned: outcome.pinned,
            status: outcome.status.to_string(),
            reason: outcome.reason.clone(),
            error: outcome.error.clone(),
            seconds: outcome.seconds,
            metrics: outcome.metrics.clone(),
            outputs: record.map(Record::output_hashes).unwrap_or_default(),
        }
    }
}
