//! Reads the up-to-date results from which the sections of the report are made.

use anyhow::Result;
use serde_json::Value;

use super::stage_graph::StageNode;
use crate::engine::{Engine, ResolvedStage};
use crate::statistics::Estimate;
use crate::store::{Metrics, StageRecord};
use crate::table::{Row, Table, cell};

/// The up-to-date results of one stage.
pub struct StageResults<'a> {
    engine: &'a Engine<'a>,
    pub name: &'a str,
    pub op: &'a str,
    /// The arms that have a result, of which there is at least one.
    pub arms: Vec<ArmResult<'a>>,
}

/// One arm of a stage, with its stored result.
pub struct ArmResult<'a> {
    pub stage: &'a ResolvedStage,
    pub record: &'a StageRecord,
}

/// One arm of a stage, with one of the tables that it output.
pub struct ArmTable<'a> {
    pub stage: &'a ResolvedStage,
    pub metrics: &'a Metrics,
    pub table: Table,
}

impl<'a> StageResults<'a> {
    /// Returns the results of each node that has any.
    pub fn from_nodes(engine: &'a Engine<'a>, nodes: &[StageNode<'a>]) -> Vec<Self> {
        let mut results = vec![];
        for node in nodes {
            let mut arms = vec![];
            for arm in &node.arms {
                if let Some(record) = &arm.outcome.record {
                    arms.push(ArmResult { stage: arm.stage, record });
                }
            }
            if !arms.is_empty() {
                results.push(Self { engine, name: node.name, op: node.outcome.op, arms });
            }
        }
        results
    }

    /// Opens the output of this name, for each arm that has it.
    pub fn tables(&self, output: &str) -> Result<Vec<ArmTable<'a>>> {
        let mut tables = vec![];
        for &ArmResult { stage, record } in &self.arms {
            if let Some(artifact) = record.outputs.get(output) {
                let table = self.engine.table(&stage.name, artifact)?;
                tables.push(ArmTable { stage, metrics: &record.metrics, table });
            }
        }
        Ok(tables)
    }

    /// Returns the rows of that output for all arms, each preceded by its arm's axis values.
    pub fn rows(&self, output: &str) -> Result<Vec<Row>> {
        let mut rows = vec![];
        for ArmTable { stage, table, .. } in self.tables(output)? {
            let axis_values: Row = stage.declaration.arm.columns().collect();
            rows.extend(table.collect(|row| cell::with_columns(&axis_values, row.into()))?);
        }
        Ok(rows)
    }
}

impl ArmTable<'_> {
    /// Returns the text that each part of the stage's `grader` gives for one setting, such as `name`.
    pub fn grader_settings(&self, setting: &str) -> Vec<String> {
        let grader = &self.stage.parameters["grader"];
        let parts = grader.as_array().map_or(std::slice::from_ref(grader), Vec::as_slice);
        parts.iter().filter_map(|part| part[setting].as_str()).map(str::to_owned).collect()
    }
}

pub fn with_operator<'a>(
    stages: &'a [StageResults<'a>],
    op: &'a str,
) -> impl Iterator<Item = &'a StageResults<'a>> {
    stages.iter().filter(move |results| results.op == op)
}

/// Returns the number in a column, or NaN if there is none.
pub fn number_in(row: &Row, column: &str) -> f64 {
    row.get(column).and_then(Value::as_f64).unwrap_or(f64::NAN)
}

/// Returns the number in a column, with the interval in `COLUMN_low` and `COLUMN_high` if any.
pub fn estimate_in(row: &Row, column: &str) -> Estimate {
    Estimate {
        mean: number_in(row, column),
        low: number_in(row, &format!("{column}_low")),
        high: number_in(row, &format!("{column}_high")),
    }
}
