//! A section of the report, and the figures and tables in it.

use serde::Serialize;

use super::chart::Chart;
use super::confusion::ConfusionMatrix;
use super::format::{self, FormattedColumn};
use crate::table::Row;

/// A heading with its figures and tables. A section without items is left off the page.
#[derive(Serialize)]
pub struct ReportSection {
    pub title: &'static str,
    pub items: Vec<ReportItem>,
}

/// A numbered figure or table. It is a figure if it has a `chart` or a `matrix`, and otherwise a table of `columns`.
#[derive(Default, Serialize)]
pub struct ReportItem {
    /// The stage that the caption names. It is empty for an item that covers several stages.
    stage: String,
    caption: String,
    chart: Option<Chart>,
    matrix: Option<ConfusionMatrix>,
    columns: Vec<FormattedColumn>,
}

impl ReportItem {
    pub fn figure(stage: &str, caption: impl Into<String>, chart: Chart) -> Self {
        Self { chart: Some(chart), ..Self::captioned(stage, caption) }
    }

    pub fn matrix(stage: &str, caption: impl Into<String>, matrix: ConfusionMatrix) -> Self {
        Self { matrix: Some(matrix), ..Self::captioned(stage, caption) }
    }

    /// Returns a table of `rows`, without the columns that are empty throughout.
    pub fn table(stage: &str, caption: impl Into<String>, rows: &[Row]) -> Self {
        let mut columns = format::columns(rows);
        columns.retain(|column| column.cells.iter().any(|cell| !cell.is_empty()));
        Self { columns, ..Self::captioned(stage, caption) }
    }

    fn captioned(stage: &str, caption: impl Into<String>) -> Self {
        Self { stage: stage.to_owned(), caption: caption.into(), ..Self::default() }
    }
}
