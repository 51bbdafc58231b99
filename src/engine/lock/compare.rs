//! Compares the results of a run with those in the lock file.

use indexmap::IndexMap;

use super::active::ActiveLock;
use super::format::{LockedStage, reproducible_metrics};
use super::verdict::{LockBytesStatus, LockVerdict};
use crate::engine::outcome::StageOutcome;
use crate::engine::workflow::Workflow;
use crate::store::Metrics;

impl ActiveLock {
    /// Adds a verdict to each outcome that has a result. Each outcome must come after those of its inputs.
    pub fn add_verdicts(&self, workflow: &Workflow, outcomes: &mut [StageOutcome]) {
        let mut agreements = vec![None; workflow.stages.len()];
        for outcome in outcomes {
            let Some(index) = workflow.index_of(&outcome.name) else { continue };
            let Some(record) = &outcome.record else { continue };
            let any_input = |agreement| {
                workflow.graph.dependencies(index).any(|input| agreements[input] == Some(agreement))
            };
            let locked = self.counterpart_of(outcome);
            let agreement = match locked {
                None => LockBytesStatus::Unlocked,
                Some(locked) if locked.outputs == record.output_hashes() => LockBytesStatus::Same,
                Some(locked) if locked.key == outcome.key => LockBytesStatus::Differs,
                // The key changed only because the operator has a later version.
                Some(_) if self.earlier_key(&workflow.stages[index], &record.facts).is_some() => {
                    LockBytesStatus::Differs
                }
                // The key changed only because an input was not reproduced.
                Some(_)
                    if any_input(LockBytesStatus::Differs)
                        && !any_input(LockBytesStatus::Edited) =>
                {
                    LockBytesStatus::Differs
                }
                Some(_) => LockBytesStatus::Edited,
            };
            let moved = match locked {
                Some(locked) => {
                    changed_metrics(&locked.metrics, &reproducible_metrics(&record.metrics))
                }
                None => IndexMap::new(),
            };
            agreements[index] = Some(agreement);
            outcome.locked = Some(LockVerdict { bytes: agreement, moved });
        }
    }

    /// Finds the locked result to compare with. The best has the same name and key. The next best
    /// has the same key, since a stage may have been renamed, and the last has only the same name.
    fn counterpart_of(&self, outcome: &StageOutcome) -> Option<&LockedStage> {
        let by_name = self.file.stages.get(&outcome.name).filter(|stage| stage.key.is_some());
        let by_key = outcome.key.and_then(|key| self.stage_with_key(key));
        by_name.filter(|stage| stage.key == outcome.key).or(by_key).or(by_name)
    }
}

/// Returns the locked and the current value of each metric for which they differ.
fn changed_metrics(locked: &Metrics, current: &Metrics) -> IndexMap<String, [Option<f64>; 2]> {
    let mut changed = IndexMap::new();
    for name in locked.keys().chain(current.keys()) {
        let before = locked.get(name).copied();
        let now = current.get(name).copied();
        if before != now {
            changed.insert(name.clone(), [before, now]);
        }
    }
    changed
}
