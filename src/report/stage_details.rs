//! The entry of each stage at the end of the report, with its parameters, metrics and notes.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::json;

use super::format;
use super::stage_graph::StageNode;
use crate::table::cell;

/// One stage's entry in the report, which covers all of its arms.
#[derive(Serialize)]
pub struct StageDetails<'a> {
    title: String,
    op: &'static str,
    status: String,
    /// A tally of the arms' statuses if they differ, or else the reason why there is no result.
    detail: Option<&'a String>,
    /// The total time that the arms' results took to compute.
    time: Option<String>,
    /// Each parameter's name, with the distinct values that the arms give it.
    parameters: Vec<(String, IndexSet<String>)>,
    /// Each metric's name and value. It is empty for a stage with several arms.
    metrics: Vec<(String, String)>,
    notes: IndexSet<&'a String>,
}

impl<'a> StageDetails<'a> {
    pub fn new(node: &'a StageNode) -> Self {
        let records = node.arms.iter().filter_map(|arm| arm.outcome.record.as_ref());
        let seconds: Vec<f64> = records.map(|record| record.seconds).collect();
        let reason = node.outcome.record.is_none().then_some(&node.outcome.reason);
        let metrics = match node.arms.len() {
            1 => format::metrics(&node.outcome.metrics).into_iter().collect(),
            _ => vec![],
        };
        Self {
            title: node.title(),
            op: node.outcome.op,
            status: node.outcome.status_label(),
            detail: node.mixed_statuses.as_ref().or(reason),
            time: (!seconds.is_empty()).then(|| format::duration(seconds.iter().sum())),
            parameters: parameter_values(node).into_iter().collect(),
            metrics,
            notes: node.arms.iter().flat_map(|arm| &arm.outcome.notes).collect(),
        }
    }
}

/// Returns the distinct values of each parameter across the arms, without unset or empty values.
fn parameter_values(node: &StageNode) -> IndexMap<String, IndexSet<String>> {
    let mut values: IndexMap<String, IndexSet<String>> = IndexMap::new();
    for arm in &node.arms {
        let stage = arm.stage;
        let mut parameters = stage.public_parameters();
        parameters["seed"] = json!(stage.operator.uses_seed().then_some(stage.declaration.seed));
        for (name, value) in format::flatten(&parameters) {
            if !value.is_null() && *value != json!([]) && *value != json!({}) {
                values.entry(name).or_default().insert(cell::display(value).into_owned());
            }
        }
    }
    values
}
