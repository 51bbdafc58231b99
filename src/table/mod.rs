//! Tables, which are rows of JSON values that are streamed from and to JSON Lines files.

pub mod cell;
mod chunks;
pub mod export;
pub mod group_names;
pub mod indexed;
pub mod ngrams;
pub mod read;
pub mod rewrite;
pub mod row_key;
mod row_notes;
pub mod split;
pub mod template;
mod writer;

use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indexmap::IndexSet;

pub use self::row_notes::RowNotes;
pub use self::writer::TableWriter;

/// The limit on the size of one row, as text in a user's file or in the store.
pub const MAX_ROW_BYTES: usize = 8 << 20;
const BUFFER_BYTES: usize = 64 << 10;

/// One row of a table, which maps column names to values and keeps them in order.
pub type Row = serde_json::Map<String, serde_json::Value>;

/// Converts any struct or map to a row.
pub fn to_row(value: impl serde::Serialize) -> Result<Row> {
    match serde_json::to_value(value)? {
        serde_json::Value::Object(row) => Ok(row),
        other => anyhow::bail!("{other} is not a row"),
    }
}

/// A stored table, which is a JSON Lines file. Its rows need not all have the same columns.
#[derive(Clone, Debug)]
pub struct Table {
    /// The table's name in messages.
    pub name: String,
    pub path: PathBuf,
}

impl Table {
    /// Streams the rows from the file.
    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let lines = BufReader::new(fs_err::File::open(&self.path)?).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    /// Lazily passes each row through `read`. The row's number is added to any error from it.
    pub fn map<T>(
        &self,
        mut read: impl FnMut(Row) -> Result<T>,
    ) -> Result<impl Iterator<Item = Result<T>>> {
        Ok(self
            .rows()?
            .enumerate()
            .map(move |(index, row)| read(row?).with_context(|| self.describe_row(index))))
    }

    /// Calls `visit` with each row as it is stored, with its newline and without parsing it.
    pub fn for_each_line(&self, mut visit: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        let mut file = BufReader::with_capacity(BUFFER_BYTES, fs_err::File::open(&self.path)?);
        let mut line = vec![];
        while file.read_until(b'\n', &mut line)? > 0 {
            visit(&line)?;
            line.clear();
        }
        Ok(())
    }

    /// Collects the results of `map`, and stops at the first error.
    pub fn collect<T>(&self, read: impl FnMut(Row) -> Result<T>) -> Result<Vec<T>> {
        self.map(read)?.collect()
    }

    /// Names the row at `index` for a message, as in "row 3 of `data`".
    pub fn describe_row(&self, index: usize) -> String {
        format!("row {} of `{}`", index + 1, self.name)
    }

    pub fn first(&self) -> Result<Option<Row>> {
        self.rows()?.next().transpose()
    }

    /// Returns up to `max_rows` rows, evenly spaced from the first to the last.
    pub fn evenly_spaced_rows(&self, max_rows: usize) -> Result<Vec<Row>> {
        let total = self.count()?;
        let taken = max_rows.min(total);
        let indices: Vec<usize> =
            (0..taken).map(|index| index * (total - 1) / (taken - 1).max(1)).collect();
        let rows =
            self.rows()?.enumerate().filter(|(index, _)| indices.binary_search(index).is_ok());
        rows.map(|(_, row)| row).collect()
    }

    /// Counts the rows without parsing them.
    pub fn count(&self) -> Result<usize> {
        let mut count = 0;
        self.for_each_line(|_| {
            count += 1;
            Ok(())
        })?;
        Ok(count)
    }

    /// Returns every column that some row has, in order of first appearance.
    pub fn columns(&self) -> Result<IndexSet<String>> {
        let mut columns = IndexSet::new();
        for row in self.rows()? {
            columns.extend(row?.into_iter().map(|(name, _)| name));
        }
        Ok(columns)
    }
}
