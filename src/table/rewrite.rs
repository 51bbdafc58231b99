//! Filters or extends a table on all of a stage's threads, and parses only the columns that are read.

use std::borrow::Cow;
use std::fmt;
use std::io::BufReader;

use anyhow::{Context, Result};
use serde::de::{Deserializer, IgnoredAny, MapAccess, Visitor};

use super::chunks::{for_each_chunk, read_chunk};
use super::{Row, Table, TableWriter};

/// This bounds the memory of chunks that wait to be written, however much their rows grow.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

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
            |chunk| RewrittenChunk::new(chunk, &edit),
            |mut done| loop {
                rows_read += done.rows_read;
                done.result.with_context(|| self.describe_row(rows_read))?;
                writer.write_lines(&done.lines, done.rows_written)?;
                if done.unread.is_empty() {
                    return Ok(true);
                }
                done = RewrittenChunk::new(&done.unread, &edit);
            },
        )
    }
}

/// What has been made of one chunk, up to any row that failed.
struct RewrittenChunk {
    lines: Vec<u8>,
    rows_read: usize,
    rows_written: usize,
    /// The lines that were left when the output reached `MAX_OUTPUT_BYTES`.
    unread: Vec<u8>,
    result: Result<()>,
}

impl RewrittenChunk {
    fn new(chunk: &[u8], edit: impl Fn(StoredRow) -> Result<RowEdit>) -> Self {
        let lines = Vec::with_capacity(2 * chunk.len());
        let mut done =
            Self { lines, rows_read: 0, rows_written: 0, unread: vec![], result: Ok(()) };
        done.result = done.fill(chunk, edit);
        done
    }

    fn fill(&mut self, chunk: &[u8], edit: impl Fn(StoredRow) -> Result<RowEdit>) -> Result<()> {
        let mut rest = str::from_utf8(chunk)?;
        while !rest.is_empty() && self.lines.len() < MAX_OUTPUT_BYTES {
            let line;
            (line, rest) = rest.split_once('\n').unwrap_or((rest, ""));
            self.write(line, edit(StoredRow(line))?)?;
            self.rows_read += 1;
        }
        self.unread = rest.into();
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
