//! `pin`: a stored result that stands in for a stage, whatever its inputs and parameters have become.

use anyhow::{Context, Result, bail, ensure};

use super::sources::Fetch;
use super::{Engine, StageOutcome};
use crate::store::Hash;

impl Engine<'_> {
    /// `None` unless the stage has a `pin`.
    pub(super) fn pinned(&self, index: usize) -> Option<Result<StageOutcome>> {
        let pin = self.workflow.stages[index].stage.pin.as_ref()?;
        Some(self.find_pinned(index, &pin.to_lowercase()))
    }

    fn find_pinned(&self, index: usize, pin: &str) -> Result<StageOutcome> {
        let step = &self.workflow.stages[index];
        let gone = || {
            format!(
                "the cache has no whole result under the pinned key {pin}; correct `pin`, or remove it"
            )
        };
        let key = match self.store.keys_from(pin)[..] {
            [key] => key,
            [] => self.key_elsewhere(pin).with_context(gone)?,
            _ => bail!("several keys start with {pin}; give `pin` more of the key"),
        };
        let found = self.find(step, key);
        let record = found
            .as_ref()
            .and_then(|found| found.record.clone())
            .or_else(|| Some(self.store.result(key)?.into()));
        let record = record.with_context(gone)?;
        let has = |output: &super::OutputPort| {
            record.outputs.get(&*output.name).is_some_and(|own| own.kind == output.kind.0)
        };
        ensure!(
            record.op == step.definition.spec.name && step.outputs.iter().all(has),
            "the pinned key {pin} is a result of `{}` that does not fit this stage; correct `pin`, or remove it",
            record.op
        );
        // The result may refer to files that the stage loads. If they are gone, what reads them says so.
        self.known.add(&self.sources(index, Fetch::Never).unwrap_or_default());
        let mut outcome = StageOutcome { reason: "pinned".to_owned(), ..found.with_context(gone)? };
        outcome.pinned = true;
        outcome.notes.push(format!(
            "pinned to {pin}: changes to this stage and to its inputs are ignored until `pin` is removed"
        ));
        Ok(outcome)
    }

    /// A remote can be asked only for a whole key.
    fn key_elsewhere(&self, pin: &str) -> Option<Hash> {
        let mut locked = self
            .workflow
            .locked
            .iter()
            .flat_map(|locked| locked.lock.stages.values().filter_map(|stage| stage.key));
        locked
            .find(|key| key.to_string().starts_with(pin))
            .or_else(|| pin.to_owned().try_into().ok())
    }
}
