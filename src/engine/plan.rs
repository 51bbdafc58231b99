//! What a run would do, worked out with no download and no work.

use std::collections::HashMap;

use super::execute::Inputs;
use super::outcome::{Host, Touches};
use super::sources::{Fetch, NotFetched};
use super::{Engine, Outcome, Source, Status};
use crate::store::Hash;

impl Engine<'_> {
    /// For `targets` and all that they need, each after its inputs.
    pub fn plan(&self, targets: &[usize]) -> Vec<Outcome> {
        let order = self.workflow.graph.order(targets.iter().copied());
        let mut outcomes = vec![None; self.workflow.steps.len()];
        let mut makers: HashMap<Hash, &str> = HashMap::new();
        for &index in &order {
            let step = &self.workflow.steps[index];
            let mut outcome = self.predict(index, Inputs::gather(self.workflow, index, &outcomes));
            outcome.touches = Some(self.touches(index));
            let last = outcome.record.as_ref().map(|record| record.seconds);
            outcome.last_seconds =
                last.or_else(|| Some(self.store.record(self.last_key(step)?)?.seconds));
            if let (Status::Stale, Some(key)) = (outcome.status, outcome.key) {
                let maker = *makers.entry(key).or_insert(&step.name);
                if maker != step.name && !self.options.force.contains(&index) {
                    outcome.status = Status::Waiting;
                    outcome.reason = format!("it is the same as `{maker}`");
                    outcome.last_seconds = None;
                }
            }
            outcomes[index] = Some(outcome);
        }
        order.into_iter().filter_map(|index| outcomes[index].take()).collect()
    }

    fn touches(&self, index: usize) -> Touches {
        let (steps, finder) = (&self.workflow.steps, self.finder(index, Fetch::Never));
        let (step, mut touches) = (&steps[index], Touches::default());
        match step.operator.sources(&finder) {
            Ok(sources) => touches.files.extend(sources.iter().map(Source::label)),
            Err(error) => touches.files.extend(error.downcast().map(|NotFetched(source)| source)),
        }
        // A stage with no inputs only describes a service, for others to call.
        let callers =
            step.wires().map(|wire| &steps[wire.step]).filter(|other| other.inputs.is_empty());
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

    fn predict(&self, index: usize, inputs: Result<Inputs, String>) -> Outcome {
        let step = &self.workflow.steps[index];
        let stale = |reason: String| Outcome::new(step, Status::Stale, reason);
        if let Some(pinned) = self.pinned(index).filter(|_| inputs.is_ok()) {
            return pinned.unwrap_or_else(|error| stale(format!("{error:#}")));
        }
        match inputs.map(|inputs| self.key(index, &inputs, Fetch::Never)) {
            Err(_) if self.options.force.contains(&index) => stale("forced".to_owned()),
            Err(missing) => Outcome::new(step, Status::Waiting, format!("waits for {missing}")),
            Ok(Err(error)) => match error.downcast_ref() {
                Some(NotFetched(source)) => stale(format!("{source} has not been downloaded")),
                None => stale(format!("{error:#}")),
            },
            Ok(Ok(keyed)) => match self.stored(&keyed) {
                Some(record) => self.outcome(step, keyed.key, Status::Cached, "up to date", record),
                None => Outcome { key: Some(keyed.key), ..stale(self.reason(&keyed)) },
            },
        }
    }
}
