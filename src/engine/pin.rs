//! `pin`: a stored result that stands in for a stage, whatever its inputs and parameters have become.

use anyhow::{Context, Result, bail, ensure};

use super::sources::Fetch;
use super::{Engine, Outcome, Status};

impl Engine<'_> {
    /// `None` unless the stage has a `pin`.
    pub(super) fn pinned(&self, index: usize) -> Option<Result<Outcome>> {
        let pin = self.workflow.steps[index].stage.pin.as_ref()?;
        Some(self.find_pinned(index, &pin.to_lowercase()))
    }

    fn find_pinned(&self, index: usize, pin: &str) -> Result<Outcome> {
        let step = &self.workflow.steps[index];
        let gone = || {
            format!(
                "the cache has no whole result under the pinned key {pin}; correct `pin`, or remove it"
            )
        };
        let key = match self.store.keys_from(pin)[..] {
            [key] => key,
            [] => bail!(gone()),
            _ => bail!("several keys start with {pin}; give `pin` more of the key"),
        };
        let record = self.store.result(key).with_context(gone)?;
        let has = |output: &super::Output| {
            record.outputs.get(&*output.name).is_some_and(|own| own.kind == output.kind.0)
        };
        ensure!(
            record.op == step.definition.spec.name && step.outputs.iter().all(has),
            "the pinned key {pin} is a result of `{}` that does not fit this stage; correct `pin`, or remove it",
            record.op
        );
        // The result may refer to files that the stage loads. If they are gone, what reads them says so.
        self.known
            .add(&step.operator.sources(&self.finder(index, Fetch::Never)).unwrap_or_default());
        let mut outcome = self.outcome(step, key, Status::Cached, "pinned", record);
        outcome.pinned = true;
        outcome.notes.push(format!(
            "pinned to {pin}: changes to this stage and to its inputs are ignored until `pin` is removed"
        ));
        Ok(outcome)
    }
}
