//! Labels the groups that `eval.compare` and `select.best` form from their input `results`.
//!
//! An arm is one combination of the values of a `matrix`. Arms that differ only in the axes that the
//! parameter `over` lists, such as `seed`, belong to the same group.

use indexmap::IndexSet;

use crate::engine::InputEdge;
use crate::ops::prelude::*;
use crate::text::suggest;

/// The values that tell one group of arms from the others.
#[derive(Clone, Default)]
pub struct GroupLabel {
    /// The group's row in the output starts with these columns.
    pub columns: Row,
    /// These are the same values as text. Joined by `/`, they are the group's name.
    pub parts: Vec<String>,
}

impl GroupLabel {
    /// Returns the label of the group that `edge`, one of `all_edges`, belongs to. If the input lists
    /// several stages, the label starts with the stage's title, in the column `results`.
    pub fn new(edge: &InputEdge, all_edges: &[&InputEdge], over: &[String]) -> Self {
        let mut label = Self::default();
        let lists_several_stages = all_edges.last().is_some_and(|last| last.position > 0);
        if lists_several_stages {
            label.columns.insert("results".to_owned(), edge.title.clone().into());
            label.parts.push(edge.title.clone());
        }
        let arm = edge.gathered.filter_axes(|axis| over.iter().all(|name| name != axis));
        label.columns.extend(arm.columns());
        label.parts.extend(arm.assignments());
        label
    }

    pub fn name(&self) -> String {
        self.parts.join("/")
    }
}

/// Reports an axis in `over` that `results` does not have, and an axis whose column would clash with
/// one of the operator's `output_columns`.
pub fn check_axes(checker: &mut ParamChecker, over: &[String], output_columns: &[&str]) {
    let Some(axes) = checker.gathered_axes("results").map(|axes| axes.concat()) else { return };
    for name in over.iter().filter(|name| !axes.contains(name)) {
        let hint = if axes.is_empty() {
            "it averages an axis of a `matrix`, and none is gathered here".to_owned()
        } else {
            suggest(name, axes.iter().collect::<IndexSet<_>>())
        };
        checker.fail("over", format!("`results` has no axis `{name}`"), hint);
    }
    let clashes = |axis: &&String| output_columns.contains(&axis.as_str()) && !over.contains(axis);
    if let Some(axis) = axes.iter().find(clashes) {
        let message = format!("the axis `{axis}` has the name of a column that this stage writes");
        checker.fail_input("results", message, "rename the axis");
    }
}
