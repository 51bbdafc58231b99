//! The results that a command's STAGE argument names.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::anyhow;

use super::failure::Failure;
use crate::engine::{Engine, StageOutcome, Workflow};
use crate::pipeline::reference::Reference;
use crate::store::Record;

/// One output of a stage whose result is up to date.
pub struct Stored {
    pub step: usize,
    pub output: String,
    pub outcome: StageOutcome,
    pub record: Arc<Record>,
}

/// The one result that `reference` names.
pub fn stored(workflow: &Workflow, engine: &Engine, reference: &str) -> Result<Stored, Failure> {
    let steps = workflow.select(&Reference::parse(reference)).map_err(Failure::Usage)?;
    if steps.len() > 1 {
        let (count, first) = (steps.len(), &workflow.stages[steps[0]].name);
        return Err(Failure::Usage(format!(
            "`{reference}` stands for {count} results; name one, such as `{first}`"
        )));
    }
    Ok(all_stored(workflow, engine, reference)?.remove(0))
}

/// Those of the results that `reference` names that are up to date. There is at least one.
pub fn all_stored(
    workflow: &Workflow,
    engine: &Engine,
    reference: &str,
) -> Result<Vec<Stored>, Failure> {
    let wanted = Reference::parse(reference);
    let steps = workflow.select(&wanted).map_err(Failure::Usage)?;
    let outcomes = engine.plan(&steps);
    let by_name: HashMap<&str, &StageOutcome> =
        outcomes.iter().map(|outcome| (&*outcome.name, outcome)).collect();
    let mut found = vec![];
    for step in steps {
        let output = workflow.stages[step].output(wanted.output);
        let output =
            output.map_err(|(message, hint)| Failure::Usage(format!("{message}; {hint}")))?;
        let (output, outcome) =
            (output.name.to_string(), by_name[&*workflow.stages[step].name].clone());
        found.extend(outcome.record.clone().map(|record| Stored { step, output, outcome, record }));
    }
    match outcomes.iter().find(|outcome| outcome.record.is_none()) {
        Some(StageOutcome { name, reason, .. }) if found.is_empty() => Err(anyhow!(
            "`{reference}` has no up-to-date result (`{name}`: {reason}); \
             run `tunegraph run {} {reference}` first, with the same --set or --locked",
            workflow.pipeline.path().display()
        )
        .into()),
        _ => Ok(found),
    }
}
