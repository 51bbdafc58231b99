//! Works out what a run would do, without running any stage.

use std::collections::HashMap;

use super::Engine;
use super::operator::InputRecords;
use super::outcome::{ContactedHost, ExternalAccess, StageOutcome, StageStatus};
use super::source::{FetchPolicy, NotDownloaded, Source, absent_sources_note};
use super::workflow::ResolvedStage;
use crate::store::Hash;

impl Engine<'_> {
    /// Predicts the outcomes of `targets` and of all that they need, each after its inputs. It
    /// downloads no source.
    pub fn plan(&self, targets: &[usize]) -> Vec<StageOutcome> {
        self.plan_with_policy(targets, FetchPolicy::Never)
    }

    /// Plans like `plan`, but downloads the sources that are needed to compute the keys.
    pub fn plan_with_downloads(&self, targets: &[usize]) -> Vec<StageOutcome> {
        self.plan_with_policy(targets, self.default_fetch_policy())
    }

    fn plan_with_policy(&self, targets: &[usize], fetch: FetchPolicy) -> Vec<StageOutcome> {
        let order = self.workflow.graph.topological_order(targets.iter().copied());
        let mut outcomes = vec![None; self.workflow.stages.len()];
        // Of several stale stages with the same key, only the first would run.
        let mut first_with_key: HashMap<Hash, &str> = HashMap::new();
        for &index in &order {
            let stage = &self.workflow.stages[index];
            let inputs = self.workflow.gather_inputs(index, &outcomes);
            let pinned = stage.declaration.pin.as_ref().map(|pin| self.find_pinned(index, pin));
            let mut outcome = match (inputs, pinned) {
                (Err(_), _) if self.is_forced(index) => stage.outcome(StageStatus::Stale, "forced"),
                (Err(missing), _) => {
                    stage.outcome(StageStatus::Waiting, format!("waits for {missing}"))
                }
                (Ok(_), Some(Ok(pinned))) => pinned,
                (Ok(_), Some(Err(error))) => {
                    stage.outcome(StageStatus::Stale, format!("{error:#}"))
                }
                (Ok(inputs), None) => self.predict(index, &inputs, fetch),
            };
            outcome.external_access = Some(self.external_access(index));
            outcome.last_seconds = match &outcome.record {
                Some(record) => Some(record.seconds),
                None => self.previous_seconds(stage),
            };
            if let (StageStatus::Stale, Some(key)) = (outcome.status, outcome.key) {
                let first = *first_with_key.entry(key).or_insert(&stage.name);
                if first != stage.name && !self.is_forced(index) {
                    outcome.status = StageStatus::Waiting;
                    outcome.reason = format!("it is the same as `{first}`");
                    outcome.last_seconds = None;
                }
            }
            outcomes[index] = Some(outcome);
        }
        order.into_iter().filter_map(|index| outcomes[index].take()).collect()
    }

    /// Predicts the outcome of a stage that is not pinned, and whose inputs all have results.
    fn predict(&self, index: usize, inputs: &InputRecords, fetch: FetchPolicy) -> StageOutcome {
        let stage = &self.workflow.stages[index];
        let stale = |reason: String| stage.outcome(StageStatus::Stale, reason);
        let keyed = match self.compute_key(index, inputs, fetch) {
            Ok(keyed) => keyed,
            Err(error) => {
                return stale(match error.downcast_ref() {
                    Some(NotDownloaded(source)) => format!("{source} has not been downloaded"),
                    None => format!("{error:#}"),
                });
            }
        };
        match self.find_cached_unless_forced(&keyed) {
            Some(mut cached) => {
                cached.notes.extend(absent_sources_note(&keyed.sources));
                cached
            }
            None if self.store.scratch_in_use(keyed.key).is_some() => {
                StageOutcome { key: Some(keyed.key), ..stale("it is running now".to_owned()) }
            }
            None => StageOutcome { key: Some(keyed.key), ..stale(self.reason_to_run(&keyed)) },
        }
    }

    fn previous_seconds(&self, stage: &ResolvedStage) -> Option<f64> {
        Some(self.previous_result(stage)?.record?.seconds)
    }

    fn external_access(&self, index: usize) -> ExternalAccess {
        let stages = &self.workflow.stages;
        let stage = &stages[index];
        let files = match self.stage_sources(index, FetchPolicy::Never) {
            Ok(sources) => sources.iter().map(Source::label).collect(),
            Err(error) => match error.downcast() {
                Ok(NotDownloaded(source)) => vec![source],
                Err(_) => vec![],
            },
        };
        // A stage without inputs only describes a service. The stages that read it make the calls.
        let only_describes = |stage: &&ResolvedStage| stage.inputs.is_empty();
        let hosts = stage
            .input_edges()
            .map(|edge| &stages[edge.stage])
            .filter(only_describes)
            .chain((!only_describes(&stage)).then_some(stage))
            .filter_map(|stage| stage.operator.endpoint())
            .map(|endpoint| ContactedHost {
                host: endpoint.host().to_owned(),
                needs_permission: endpoint.needs_permission(),
                key_env: endpoint.key_env,
            })
            .collect();
        // A pinned stage never runs.
        let is_pinned = stage.declaration.pin.is_some();
        let commands = if is_pinned { vec![] } else { stage.operator.commands() };
        ExternalAccess { files, hosts, commands }
    }
}
