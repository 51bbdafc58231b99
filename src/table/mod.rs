//! Tables: rows of JSON values, streamed from and to JSON Lines.

pub mod cell;
pub mod export;
pub mod identity;
pub mod read;
pub mod split;
pub mod template;

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexSet;

/// Bytes, as a file or the store spells it.
pub const MOST_IN_A_ROW: usize = 8 << 20;

pub type Row = serde_json::Map<String, serde_json::Value>;

/// Any struct or map as a row.
pub fn to_row(value: impl serde::Serialize) -> Result<Row> {
    match serde_json::to_value(value)? {
        serde_json::Value::Object(row) => Ok(row),
        other => anyhow::bail!("{other} is not a row"),
    }
}

/// A table as it is stored. Rows need not all have the same columns.
#[derive(Clone, Debug)]
pub struct Table {
    /// What messages call it.
    pub name: String,
    pub path: PathBuf,
}

impl Table {
    pub fn rows(&self) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let lines = BufReader::new(fs_err::File::open(&self.path)?).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }

    /// Passes each row through `read`, and says which row it was if that fails.
    pub fn map<T>(
        &self,
        mut read: impl FnMut(Row) -> Result<T>,
    ) -> Result<impl Iterator<Item = Result<T>>> {
        Ok(self
            .rows()?
            .enumerate()
            .map(move |(index, row)| read(row?).with_context(|| self.place(index))))
    }

    pub fn collect<T>(&self, read: impl FnMut(Row) -> Result<T>) -> Result<Vec<T>> {
        self.map(read)?.collect()
    }

    pub fn place(&self, index: usize) -> String {
        format!("row {} of `{}`", index + 1, self.name)
    }

    pub fn first(&self) -> Result<Option<Row>> {
        self.rows()?.next().transpose()
    }

    /// Up to `most` rows, evenly spaced from the first to the last.
    pub fn spread(&self, most: usize) -> Result<Vec<Row>> {
        let total = self.count()?;
        let taken = most.min(total);
        let places =
            Vec::from_iter((0..taken).map(|index| index * (total - 1) / (taken - 1).max(1)));
        let rows =
            self.rows()?.enumerate().filter(|(index, _)| places.binary_search(index).is_ok());
        rows.map(|(_, row)| row).collect()
    }

    pub fn count(&self) -> Result<usize> {
        let mut lines = BufReader::new(fs_err::File::open(&self.path)?).split(b'\n');
        Ok(lines.try_fold(0, |count, line| line.map(|_| count + 1))?)
    }

    /// Every column that some row has, in order of first appearance.
    pub fn columns(&self) -> Result<IndexSet<String>> {
        self.rows()?.try_fold(IndexSet::new(), |mut columns, row| {
            columns.extend(row?.into_iter().map(|(name, _)| name));
            Ok(columns)
        })
    }
}

pub struct TableWriter {
    file: BufWriter<fs_err::File>,
    rows: usize,
}

impl TableWriter {
    pub fn create(path: &Path) -> Result<Self> {
        Ok(Self { file: BufWriter::new(fs_err::File::create(path)?), rows: 0 })
    }

    pub fn write(&mut self, row: &Row) -> Result<()> {
        serde_json::to_writer(&mut self.file, row)?;
        self.rows += 1;
        Ok(self.file.write_all(b"\n")?)
    }

    /// Returns the number of rows.
    pub fn finish(mut self) -> Result<usize> {
        self.file.flush()?;
        Ok(self.rows)
    }
}
