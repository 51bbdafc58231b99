//! Whether a run gave the bytes that the lock has.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;

use super::Locked;
use super::write::lasting;
use crate::engine::{StageOutcome, Workflow};

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Agreement {
    Same,
    /// Other bytes from the same settings, or from an input that differs.
    Differs,
    /// It, or a stage before it, is not as it was when locked.
    Edited,
    /// The lock has no result for it.
    Unlocked,
}

#[derive(Clone, Serialize)]
pub struct Verdict {
    pub bytes: Agreement,
    /// Each metric that is not as locked: what it was, and what it is.
    pub moved: IndexMap<String, [Option<f64>; 2]>,
}

impl Locked {
    /// Gives each outcome that has a result its verdict. They come each after its inputs.
    pub fn judge(&self, workflow: &Workflow, outcomes: &mut [StageOutcome]) {
        let mut agreements = vec![None; workflow.stages.len()];
        for outcome in outcomes {
            let Some((index, record)) =
                workflow.pipeline.stages.get_index_of(&outcome.name).zip(outcome.record.as_ref())
            else {
                continue;
            };
            let by_key = outcome
                .key
                .and_then(|key| self.by_key.get(&key))
                .map(|&index| &self.lock.stages[index]);
            let named = self.lock.stages.get(&outcome.name).filter(|stage| stage.key.is_some());
            let locked = named.filter(|stage| stage.key == outcome.key).or(by_key).or(named);
            let follows = |agreement| {
                workflow.graph.inputs(index).any(|input| agreements[input] == Some(agreement))
            };
            let bytes = match locked {
                None => Agreement::Unlocked,
                Some(stage) if stage.outputs == record.output_hashes() => Agreement::Same,
                Some(stage) if stage.key == outcome.key => Agreement::Differs,
                Some(_) if follows(Agreement::Differs) && !follows(Agreement::Edited) => {
                    Agreement::Differs
                }
                Some(_) => Agreement::Edited,
            };
            let now = lasting(&record.metrics);
            let moved = locked.into_iter().flat_map(|stage| {
                let names = IndexSet::<&String>::from_iter(stage.metrics.keys().chain(now.keys()));
                names.into_iter().map(|name| {
                    (name.clone(), [stage.metrics.get(name).copied(), now.get(name).copied()])
                })
            });
            agreements[index] = Some(bytes);
            outcome.locked =
                Some(Verdict { bytes, moved: moved.filter(|(_, [was, is])| was != is).collect() });
        }
    }
}
