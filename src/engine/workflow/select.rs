//! Finds the stages that a name, a glob or a matrix arm on the command line refers to.

use indexmap::IndexSet;

use super::Workflow;
use crate::pipeline::reference::{Arm, StageRef, matches_label};
use crate::text::{quoted, suggest};

/// An error message lists at most this many values of an axis.
const MAX_LISTED_VALUES: usize = 24;

impl Workflow {
    /// Returns the indices of the stages that match the name or glob in `reference`, and that have
    /// the axis values that it fixes. It is an error if there are none.
    pub fn select(&self, reference: &StageRef) -> Result<Vec<usize>, String> {
        let names_only_an_arm = reference.stage.is_empty() && !reference.fixed.is_empty();
        let pattern = if names_only_an_arm { "*" } else { reference.stage };
        let mut selected = self.select_by_name(pattern)?;
        let arm_of = |index: &usize| &self.stages[*index].declaration.arm;
        for &(axis, value) in &reference.fixed {
            let candidates: Vec<&Arm> = selected.iter().map(arm_of).collect();
            selected.retain(|index| {
                arm_of(index).get(axis).is_some_and(|setting| matches_label(value, &setting.label))
            });
            if selected.is_empty() {
                return Err(no_such_arm_message(pattern, &candidates, axis, value));
            }
        }
        Ok(selected)
    }

    fn select_by_name(&self, pattern: &str) -> Result<Vec<usize>, String> {
        let glob = glob::Pattern::new(pattern)
            .map_err(|error| format!("`{pattern}` is not a glob: {error}"))?;
        let selected: Vec<usize> = (0..self.stages.len())
            .filter(|&index| glob.matches(&self.stages[index].declaration.name))
            .collect();
        if selected.is_empty() {
            let names: IndexSet<&String> =
                self.stages.iter().map(|stage| &stage.declaration.name).collect();
            let path = self.pipeline.path().display();
            return Err(format!("{path} has no stage `{pattern}`; {}", suggest(pattern, names)));
        }
        Ok(selected)
    }
}

/// Explains that none of `arms` has `value` on `axis`, and says what to type instead.
fn no_such_arm_message(pattern: &str, arms: &[&Arm], axis: &str, value: &str) -> String {
    let labels: IndexSet<&String> =
        arms.iter().filter_map(|arm| Some(&arm.get(axis)?.label)).collect();
    if labels.is_empty() {
        let axes: IndexSet<&String> =
            arms.iter().flat_map(|arm| &arm.0).map(|setting| &setting.axis).collect();
        return format!("`{pattern}` has no axis `{axis}`; {}", suggest(axis, axes));
    }
    let problem = format!("`{pattern}` has no arm with `{axis}={value}`");
    // The user may have typed `sft@lr=0.001.log` for `sft.log@lr=0.001`.
    if let Some((value, output)) = value.rsplit_once('.')
        && output.starts_with(char::is_alphabetic)
        && labels.iter().any(|label| matches_label(value, label))
    {
        return format!(
            "{problem}; an output goes before the arm, as in `{pattern}.{output}@{axis}={value}`"
        );
    }
    let choices = quoted(labels.iter().take(MAX_LISTED_VALUES));
    format!("{problem}; choose from {choices}, or add --set {axis}={value}")
}
