//! What the parts of a page are made from, and what they make.

use anyhow::Result;
use serde::Serialize;

use super::chart::Chart;
use super::format::{self, Column};
use super::outline::Node;
use crate::engine::{Engine, ResolvedStage};
use crate::store::Record;
use crate::table::{Row, Table, cell};

/// The arms of one stage that are up to date. There is at least one.
pub struct Results<'a> {
    engine: &'a Engine<'a>,
    pub name: &'a str,
    pub op: &'a str,
    pub arms: Vec<(&'a ResolvedStage, &'a Record)>,
}

impl<'a> Results<'a> {
    pub fn all(engine: &'a Engine<'a>, nodes: &[Node<'a>]) -> Vec<Self> {
        let all = nodes.iter().map(|node| {
            let arms = node
                .arms
                .iter()
                .filter_map(|(step, outcome)| Some((*step, outcome.record.as_deref()?)));
            Self { engine, name: node.name, op: node.state.op, arms: arms.collect() }
        });
        all.filter(|results| !results.arms.is_empty()).collect()
    }

    /// One output of each arm that has it.
    pub fn tables(&self, output: &str) -> Result<Vec<(&'a ResolvedStage, Table)>> {
        let having = self
            .arms
            .iter()
            .filter_map(|(step, record)| Some((*step, record.outputs.get(output)?)));
        having
            .map(|(step, artifact)| Ok((step, self.engine.table(&step.name, artifact)?)))
            .collect()
    }

    /// The rows of those tables end to end, each after the values of its arm.
    pub fn rows(&self, output: &str) -> Result<Vec<Row>> {
        let each = self.tables(output)?.into_iter().map(|(step, table)| {
            table.collect(|row| cell::with(&step.stage.arm.columns().collect(), row.into()))
        });
        Ok(each.collect::<Result<Vec<_>>>()?.concat())
    }
}

#[derive(Serialize)]
pub struct Section {
    pub title: &'static str,
    pub items: Vec<Item>,
}

/// A numbered figure or table.
#[derive(Serialize)]
pub struct Item {
    stage: String,
    caption: String,
    chart: Option<Chart>,
    columns: Vec<Column>,
}

impl Item {
    pub fn figure(stage: &str, caption: impl Into<String>, chart: Chart) -> Self {
        Self {
            stage: stage.to_owned(),
            caption: caption.into(),
            chart: Some(chart),
            columns: vec![],
        }
    }

    pub fn table(stage: &str, caption: impl Into<String>, rows: &[Row]) -> Self {
        let mut columns = format::columns(rows);
        columns.retain(|column| column.cells.iter().any(|cell| !cell.is_empty()));
        Self { stage: stage.to_owned(), caption: caption.into(), chart: None, columns }
    }
}
