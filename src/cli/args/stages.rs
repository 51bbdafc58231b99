//! The arguments that select stages, and how they resolve to indices into `Workflow::stages`.

use std::collections::BTreeSet;

use crate::cli::command_error::CommandError;
use crate::engine::Workflow;
use crate::pipeline::reference::StageRef;

/// The arguments with which `run` and `plan` select stages.
#[derive(clap::Args)]
pub struct StageSelectionArgs {
    /// The stages to bring up to date, together with their dependencies: names, globs such as
    /// 'eval_*', or matrix arms such as sft@lr=0.001 [default: all]
    pub stages: Vec<String>,
    /// Rerun this stage even if it is cached. A stage that downloads checks its source for changes.
    /// May be repeated
    #[arg(long, value_name = "STAGE")]
    pub force: Vec<String>,
}

/// The stages that a command was asked for, as indices into `Workflow::stages`.
pub struct SelectedStages {
    /// The stages to bring up to date, which include the forced ones.
    pub targets: Vec<usize>,
    /// The stages to run even if they are cached. None of them is pinned.
    pub forced: BTreeSet<usize>,
}

impl StageSelectionArgs {
    pub fn resolve(&self, workflow: &Workflow) -> Result<SelectedStages, CommandError> {
        let mut targets = resolve_targets(workflow, &self.stages)?;
        let forced = matching_stages(workflow, &self.force)?;
        for &index in &forced {
            let stage = &workflow.stages[index];
            if stage.declaration.pin.is_some() {
                return Err(CommandError::Usage(format!(
                    "`{}` is pinned; remove its `pin` to run it",
                    stage.name
                )));
            }
        }
        targets.extend(&forced);
        Ok(SelectedStages { targets, forced: forced.into_iter().collect() })
    }
}

pub fn all_stages(workflow: &Workflow) -> Vec<usize> {
    (0..workflow.stages.len()).collect()
}

/// Returns the stages that match these names, globs or arms, or all stages if none is given.
pub fn resolve_targets(workflow: &Workflow, names: &[String]) -> Result<Vec<usize>, CommandError> {
    if names.is_empty() { Ok(all_stages(workflow)) } else { matching_stages(workflow, names) }
}

fn matching_stages(workflow: &Workflow, names: &[String]) -> Result<Vec<usize>, CommandError> {
    let mut indices = vec![];
    for name in names {
        indices.extend(workflow.select(&StageRef::parse(name)).map_err(CommandError::Usage)?);
    }
    Ok(indices)
}
