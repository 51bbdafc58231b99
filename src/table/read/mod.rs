//! Reads users' data files into rows. `formats/` has one reader for each file format.

mod data_file;
mod formats;
mod plain_lines;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use anyhow::Result;

pub use self::data_file::DataFile;
pub use self::formats::{FileFormat, read_rows};
pub use self::plain_lines::{CopiedRows, copy_plain_lines};
use super::Row;

/// What the user has said about a file, for the cases in which a reader would guess wrong.
#[derive(Clone, Copy, Default)]
pub struct ReadOptions<'a> {
    /// The character between the cells of a CSV file.
    pub separator: Option<char>,
    /// The line of a CSV file's header, counted from 1.
    pub header_row: Option<usize>,
    /// The CSV columns that stay text, whatever their cells look like.
    pub text_columns: &'a [String],
    /// Whether a double quote in a CSV file is a character like any other.
    pub literal_quotes: bool,
    /// The key of the JSON object under which the rows are.
    pub field: Option<&'a str>,
    /// The name of a workbook's sheet.
    pub sheet: Option<&'a str>,
    /// The names that the caller will give to columns. A CSV column's type may depend on its new name.
    pub rename: Option<&'a BTreeMap<String, String>>,
}

/// A callback that receives each row as it is read. An error from it stops the reading.
pub type RowSink<'a> = &'a mut dyn FnMut(Row) -> Result<()>;
