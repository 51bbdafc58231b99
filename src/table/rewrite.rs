//! Filters or extends a table on all of a stage's threads, and parses only the columns that are read.

use std::borrow::Cow;
use std::fmt;
use std::io::BufReader;

use anyhow::{Context, Result};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::chunks::{for_each_chunk, read_chunk};
use super::{Row, Table, TableWriter};

/// What becomes of a row.
pub enum RowEdit {
    Drop,
    Keep,
    /// These columns are added at the end. The row must have none of them.
    Append(Row),
    Replace(Row),
}

/// A row as it is stored, which is parsed only on demand.
#[derive(Clone, Copy)]
pub struct StoredRow<'a>(&'a str);

impl StoredRow<'_> {
    pub fn parse(self) -> Result<Row> {
        Ok(serde_json::from_str(self.0)?)
    }

    /// Calls `read` with only the columns whose names occur in `text`, such as a template's source. If
    /// that fails, it is called with the whole row, so that its message can name the other columns.
    pub fn read_named_in<T>(self, text: &str, read: impl Fn(&Row) -> Result<T>) -> Result<T> {
        let row = serde_json::Deserializer::from_str(self.0).deserialize_map(NamedColumns(text))?;
        read(&row).or_else(|_| read(&self.parse()?))
    }
}

/// Reads the columns whose names occur in this text, and skips the others.
struct NamedColumns<'a>(&'a str);

#[derive(serde::Deserialize)]
struct ColumnName<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for NamedColumns<'_> {
    type Value = Row;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a row")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Row, A::Error> {
        let mut row = Row::new();
        while let Some(ColumnName(name)) = map.next_key()? {
            if self.0.contains(&*name) {
                row.insert(name.into_owned(), map.next_value()?);
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(row)
    }
}

impl Table {
    /// Writes each row as `edit` says. The error of the first row that fails gets the row's number.
    pub fn rewrite(
        &self,
        writer: &mut TableWriter,
        edit: impl Fn(StoredRow) -> Result<RowEdit> + Sync,
    ) -> Result<()> {
        let mut file = BufReader::new(fs_err::File::open(&self.path)?);
        let mut rows_read = 0;
        for_each_chunk(
            || Ok(read_chunk(&mut file, u64::MAX)?),
            |chunk| {
                let mut done = RewrittenChunk::default();
                let result = done.fill(chunk, &edit);
                (done, result)
            },
            |(done, result)| {
                rows_read += done.rows_read;
                result.with_context(|| self.describe_row(rows_read))?;
                writer.write_lines(&done.lines, done.rows_written)?;
                Ok(true)
            },
        )
    }
}

/// What has been made of one chunk, up to any row that failed.
#[derive(Default)]
struct RewrittenChunk {
    lines: Vec<u8>,
    rows_read: usize,
    rows_written: usize,
}

impl RewrittenChunk {
    fn fill(&mut self, chunk: &[u8], edit: impl Fn(StoredRow) -> Result<RowEdit>) -> Result<()> {
        self.lines.reserve(2 * chunk.len());
        for line in str::from_utf8(chunk)?.lines() {
            self.write(line, edit(StoredRow(line))?)?;
            self.rows_read += 1;
        }
        Ok(())
    }

    fn write(&mut self, line: &str, edit: RowEdit) -> Result<()> {
        match edit {
            RowEdit::Drop => return Ok(()),
            RowEdit::Append(added) if !added.is_empty() && line != "{}" => {
                // The row's closing brace is left out, and the opening one of `added` becomes a comma.
                self.lines.extend(line.strip_suffix('}').context("it is cut short")?.as_bytes());
                let joint = self.lines.len();
                serde_json::to_writer(&mut self.lines, &added)?;
                self.lines[joint] = b',';
            }
            RowEdit::Append(added) if added.is_empty() => self.lines.extend(line.as_bytes()),
            RowEdit::Keep => self.lines.extend(line.as_bytes()),
            RowEdit::Append(row) | RowEdit::Replace(row) => {
                serde_json::to_writer(&mut self.lines, &row)?
            }
        }
        self.lines.push(b'\n');
        self.rows_written += 1;
        Ok(())
    }
}
