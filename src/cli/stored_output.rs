//! Finds the cached outputs that a command's `STAGE[.OUTPUT]` argument names.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::anyhow;

use super::command_error::CommandError;
use crate::engine::{Engine, StageOutcome, Workflow};
use crate::pipeline::reference::StageRef;
use crate::store::{Artifact, StageRecord};

/// One output of a stage whose result is up to date in the cache.
pub struct StoredOutput {
    /// The stage's index in `Workflow::stages`.
    pub stage_index: usize,
    /// The output's name, which is a key of `record.outputs`.
    pub output_name: String,
    pub outcome: StageOutcome,
    pub record: Arc<StageRecord>,
}

impl StoredOutput {
    /// Returns the output that `reference` names. It is an error if it matches several stages.
    pub fn find_one(
        workflow: &Workflow,
        engine: &Engine,
        reference: &str,
    ) -> Result<Self, CommandError> {
        let indices = workflow.select(&StageRef::parse(reference)).map_err(CommandError::Usage)?;
        if indices.len() > 1 {
            return Err(CommandError::Usage(format!(
                "`{reference}` stands for {} results; name one, such as `{}`",
                indices.len(),
                workflow.stages[indices[0]].name
            )));
        }
        Ok(Self::find_all(workflow, engine, reference)?.remove(0))
    }

    /// Returns the up-to-date outputs that `reference` matches. It is an error if there are none.
    pub fn find_all(
        workflow: &Workflow,
        engine: &Engine,
        reference: &str,
    ) -> Result<Vec<Self>, CommandError> {
        let parsed = StageRef::parse(reference);
        let indices = workflow.select(&parsed).map_err(CommandError::Usage)?;
        let outcomes = engine.plan(&indices);
        let outcome_by_name: HashMap<&str, &StageOutcome> =
            outcomes.iter().map(|outcome| (&*outcome.name, outcome)).collect();
        let mut found = vec![];
        for stage_index in indices {
            let stage = &workflow.stages[stage_index];
            let output = stage.output(parsed.output).map_err(|error| {
                CommandError::Usage(format!("{}; {}", error.message, error.hint))
            })?;
            let outcome = outcome_by_name[&*stage.name];
            if let Some(record) = &outcome.record {
                found.push(Self {
                    stage_index,
                    output_name: output.name.to_string(),
                    outcome: outcome.clone(),
                    record: record.clone(),
                });
            }
        }
        if found.is_empty()
            && let Some(stale) = outcomes.iter().find(|outcome| outcome.record.is_none())
        {
            if let Some(running) =
                outcomes.iter().find(|outcome| engine.live_log(outcome).is_some())
            {
                return Err(CommandError::Failed(anyhow!(
                    "`{reference}` has no result yet: `{}` is running now",
                    running.name
                )));
            }
            return Err(CommandError::Failed(anyhow!(
                "`{reference}` has no up-to-date result (`{}`: {}); \
                 run `tunegraph run {} {reference}` first, with the same --set or --locked",
                stale.name,
                stale.reason,
                workflow.pipeline.path().display()
            )));
        }
        Ok(found)
    }

    pub fn artifact(&self) -> &Artifact {
        &self.record.outputs[&self.output_name]
    }
}
