//! What a run would do, worked out with no download and no work.

use std::collections::HashMap;
use std::path::PathBuf;

use anyhow::Result;

use super::execute::Inputs;
use super::outcome::{Host, Touches};
use super::sources::{Fetch, NotFetched, absence};
use super::{Engine, Source, StageOutcome, StageStatus};
use crate::store::Hash;

impl Engine<'_> {
    /// For `targets` and all that they need, each after its inputs.
    pub fn plan(&self, targets: &[usize]) -> Vec<StageOutcome> {
        self.plan_with(targets, Fetch::Never)
    }

    /// As `plan`, but it downloads the sources that it needs to know the keys.
    pub fn look_up(&self, targets: &[usize]) -> Vec<StageOutcome> {
        self.plan_with(targets, self.fetch())
    }

    /// Each source of a stage that is not on the hub, and where it can be read.
    pub fn own_sources(&self, index: usize) -> Result<Vec<(Hash, PathBuf)>> {
        let (finder, sources) =
            (self.finder(index, self.fetch()), self.sources(index, self.fetch())?);
        let own = sources.iter().filter(|source| !source.is_on_hub());
        own.map(|source| Ok((source.hash, finder.locate(source)?))).collect()
    }

    fn plan_with(&self, targets: &[usize], fetch: Fetch) -> Vec<StageOutcome> {
        let order = self.workflow.graph.order(targets.iter().copied());
        let mut outcomes = vec![None; self.workflow.stages.len()];
        let mut makers: HashMap<Hash, &str> = HashMap::new();
        for &index in &order {
            let step = &self.workflow.stages[index];
            let mut outcome =
                self.predict(index, Inputs::gather(self.workflow, index, &outcomes), fetch);
            outcome.touches = Some(self.touches(index));
            let last = outcome.record.as_ref().map(|record| record.seconds);
            outcome.last_seconds = last.or_else(|| Some(self.last(step)?.1?.seconds));
            if let (StageStatus::Stale, Some(key)) = (outcome.status, outcome.key) {
                let maker = *makers.entry(key).or_insert(&step.name);
                if maker != step.name && !self.options.force.contains(&index) {
                    outcome.status = StageStatus::Waiting;
                    outcome.reason = format!("it is the same as `{maker}`");
                    outcome.last_seconds = None;
                }
            }
            outcomes[index] = Some(outcome);
        }
        order.into_iter().filter_map(|index| outcomes[index].take()).collect()
    }

    fn touches(&self, index: usize) -> Touches {
        let steps = &self.workflow.stages;
        let (step, mut touches) = (&steps[index], Touches::default());
        match self.sources(index, Fetch::Never) {
            Ok(sources) => touches.files.extend(sources.iter().map(Source::label)),
            Err(error) => touches.files.extend(error.downcast().map(|NotFetched(source)| source)),
        }
        // A stage with no inputs only describes a service, for others to call.
        let callers =
            step.wires().map(|wire| &steps[wire.stage]).filter(|other| other.inputs.is_empty());
        let callers = callers.chain(Some(step).filter(|step| !step.inputs.is_empty()));
        for endpoint in callers.filter_map(|step| step.operator.endpoint()) {
            touches.hosts.push(Host {
                host: endpoint.host().to_owned(),
                needs_permission: endpoint.needs_permission(),
                key_env: endpoint.key_env,
            });
        }
        touches
    }

    fn predict(&self, index: usize, inputs: Result<Inputs, String>, fetch: Fetch) -> StageOutcome {
        let step = &self.workflow.stages[index];
        let stale = |reason: String| StageOutcome::new(step, StageStatus::Stale, reason);
        if let Some(pinned) = self.pinned(index).filter(|_| inputs.is_ok()) {
            return pinned.unwrap_or_else(|error| stale(format!("{error:#}")));
        }
        match inputs.map(|inputs| self.key(index, &inputs, fetch)) {
            Err(_) if self.options.force.contains(&index) => stale("forced".to_owned()),
            Err(missing) => {
                StageOutcome::new(step, StageStatus::Waiting, format!("waits for {missing}"))
            }
            Ok(Err(error)) => match error.downcast_ref() {
                Some(NotFetched(source)) => stale(format!("{source} has not been downloaded")),
                None => stale(format!("{error:#}")),
            },
            Ok(Ok(keyed)) => match self.stored(&keyed) {
                Some(mut found) => {
                    found.notes.extend(absence(&keyed.sources));
                    found
                }
                None => StageOutcome { key: Some(keyed.key), ..stale(self.reason(&keyed)) },
            },
        }
    }
}
