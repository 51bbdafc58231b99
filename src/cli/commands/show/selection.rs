//! Streams the rows and columns that `show --where` and `--columns` select from one or more tables.

use anyhow::{Context, Result, bail};
use indexmap::IndexSet;
use serde_json::Value;

use crate::table::template::Template;
use crate::table::{Row, Table, cell};
use crate::text::{counted, suggest};

/// A result's table, with the columns to put in front of each of its rows.
pub struct LabelledTable {
    pub labels: Row,
    pub table: Table,
}

impl LabelledTable {
    fn rows(&self) -> Box<dyn Iterator<Item = Result<Row>> + '_> {
        match self.table.rows() {
            Ok(rows) => Box::new(rows.map(|row| cell::with_columns(&self.labels, row?.into()))),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    }
}

/// A part of some tables, which are read one after another.
pub struct Selection<'a> {
    tables: &'a [LabelledTable],
    /// The columns to keep, in order. `None` keeps them all.
    columns: Option<IndexSet<String>>,
    condition: Option<Template<'a>>,
}

/// How many rows there are, and how many of them meet the condition.
pub struct RowCounts {
    pub total: usize,
    /// This is `None` if there is no condition.
    pub matched: Option<usize>,
}

impl<'a> Selection<'a> {
    /// Fails if no row has one of `columns`, or if `condition` cannot be evaluated on the first row.
    pub fn new(
        tables: &'a [LabelledTable],
        columns: &[String],
        condition: Option<&'a str>,
    ) -> Result<Self> {
        let condition = condition
            .map(Template::expression)
            .transpose()
            .context("--where needs a condition such as \"score >= 0.7 and type == 'bridge'\"")?;
        let mut selection = Self { tables, columns: None, condition };
        if !columns.is_empty() {
            let named: IndexSet<String> =
                columns.iter().map(|name| name.trim().to_owned()).collect();
            check_columns_exist(tables, &named)?;
            // The labels are kept, or the rows of different arms could not be told apart.
            let labels = label_names(tables);
            selection.columns = Some(labels.difference(&named).chain(&named).cloned().collect());
        }
        // A misspelt name is thus refused before anything is printed.
        selection.rows_or_skips().next().transpose()?;
        Ok(selection)
    }

    /// Returns every column that a selected row may have.
    pub fn column_names(&self) -> Result<Vec<String>> {
        if let Some(columns) = &self.columns {
            return Ok(columns.iter().cloned().collect());
        }
        let mut columns = label_names(self.tables);
        for labelled in self.tables {
            columns.extend(labelled.table.columns()?);
        }
        Ok(columns.into_iter().collect())
    }

    /// Passes the first `limit` selected rows to `consume`. If there is a condition, it then reads
    /// the remaining rows, and returns how many met it in all.
    pub fn stream(
        &self,
        limit: usize,
        consume: impl FnOnce(&mut dyn Iterator<Item = Result<Row>>) -> Result<()>,
    ) -> Result<Option<usize>> {
        let mut matched = 0;
        let mut rows = self.rows_or_skips().filter_map(Result::transpose).inspect(|_| matched += 1);
        consume(&mut rows.by_ref().take(limit).map(|row| Ok(self.keep_columns(row?))))?;
        if self.condition.is_none() {
            return Ok(None);
        }
        rows.try_for_each(|row| row.map(drop))?;
        drop(rows);
        Ok(Some(matched))
    }

    /// Counts the rows of all the tables, whether or not they meet the condition.
    pub fn total_rows(&self) -> Result<usize> {
        self.tables.iter().map(|labelled| labelled.table.count()).sum()
    }

    /// Yields each row that meets the condition, and `None` for each that does not.
    fn rows_or_skips(&self) -> impl Iterator<Item = Result<Option<Row>>> {
        self.tables.iter().flat_map(move |labelled| {
            labelled.rows().enumerate().map(move |(index, row)| {
                let row = row?;
                let Some(condition) = &self.condition else { return Ok(Some(row)) };
                let is_match = condition.is_true_for(&row).with_context(|| {
                    format!("--where fails on {}", labelled.table.describe_row(index))
                })?;
                Ok(is_match.then_some(row))
            })
        })
    }

    /// Returns the chosen columns of `row`, with a null for any that it lacks.
    fn keep_columns(&self, mut row: Row) -> Row {
        let Some(columns) = &self.columns else { return row };
        columns.iter().map(|name| (name.clone(), row.remove(name).unwrap_or(Value::Null))).collect()
    }
}

impl RowCounts {
    pub fn summary(&self) -> String {
        let all_rows = counted(self.total, "row");
        match self.matched {
            Some(matched) => format!("{matched} of {all_rows} matched"),
            None => all_rows,
        }
    }

    /// Returns the line that follows a table of which at most `limit` rows were printed.
    pub fn footer(&self, limit: usize) -> String {
        const HINT: &str = "--limit N or --format jsonl gives more";
        let summary = self.summary();
        match self.matched {
            None if limit < self.total => format!("{limit} of {summary}; {HINT}"),
            Some(matched) if limit < matched => format!("{summary}, {limit} shown; {HINT}"),
            _ => summary,
        }
    }
}

fn label_names(tables: &[LabelledTable]) -> IndexSet<String> {
    tables.iter().flat_map(|labelled| labelled.labels.keys().cloned()).collect()
}

/// Reads rows until each of `names` has been seen. Tables without rows pass, as they have no known columns.
fn check_columns_exist(tables: &[LabelledTable], names: &IndexSet<String>) -> Result<()> {
    let mut seen = IndexSet::new();
    for row in tables.iter().flat_map(LabelledTable::rows) {
        seen.extend(row?.into_iter().map(|(name, _)| name));
        if names.is_subset(&seen) {
            return Ok(());
        }
    }
    match names.difference(&seen).next() {
        Some(name) if !seen.is_empty() => {
            bail!("--columns: there is no column `{name}`; {}", suggest(name, &seen))
        }
        _ => Ok(()),
    }
}
