//! Splits a CSV file into records, and finds the lines that error messages point to.

use std::io::{BufReader, Read};

use anyhow::{Result, anyhow};
use csv::{ReaderBuilder, StringRecord};

use crate::table::MAX_ROW_BYTES;
use crate::table::read::DataFile;

/// Returns every record that is not blank, including the header and any titles above it.
pub fn read_records(
    file: DataFile,
    separator: u8,
    quoting: bool,
) -> Result<impl Iterator<Item = Result<StringRecord>>> {
    let (text, meter) = file.open()?;
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .quoting(quoting)
        .from_reader(text);
    let mut records = reader.into_records();
    let next_record = move || {
        let offset = records.reader().position().byte();
        let record = records.next()?.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => anyhow!(
                "line {} is not UTF-8; save the file as \"CSV UTF-8\", or if it is compressed, \
                 set `gzip`",
                line_at(file, offset)
            ),
            _ if meter.is_over_limit() => anyhow!(
                "line {}: {error}; look there for a quote that is never closed, or split the row",
                line_at(file, offset)
            ),
            _ => anyhow!("it cannot be read as CSV: {error}"),
        });
        meter.reset();
        Some(record)
    };
    Ok(std::iter::from_fn(next_record)
        .filter(|record| !record.as_ref().is_ok_and(|record| count_filled_cells(record) == 0)))
}

/// Returns every byte of the file's text, with no limit on the size of a row.
fn read_bytes(file: DataFile) -> Result<impl Iterator<Item = std::io::Result<u8>>> {
    let (text, meter) = file.open()?;
    Ok(BufReader::new(text).bytes().inspect(move |_| meter.reset()))
}

/// Returns the byte offset at which `record` starts.
pub fn offset_of(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::byte)
}

/// Returns the line on which `record` starts. It reads the file again, as `line_at` does.
pub fn line_of(file: DataFile, record: &StringRecord) -> u64 {
    line_at(file, offset_of(record))
}

/// Returns the line, counted from 1, of the first byte from `offset` on that is not a line break.
///
/// The file is read again, because the csv crate's own count stops short of the line breaks before a
/// record: blank lines, and the second half of a CRLF.
pub fn line_at(file: DataFile, offset: u64) -> u64 {
    let bytes = read_bytes(file).into_iter().flatten();
    let mut line = 1;
    let mut previous = 0;
    for (byte, position) in bytes.map_while(Result::ok).zip(0..) {
        if position >= offset && !b"\r\n".contains(&byte) {
            break;
        }
        line += u64::from(byte == b'\r' || (byte == b'\n' && previous != b'\r'));
        previous = byte;
    }
    line
}

pub fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

pub fn count_filled_cells(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !is_blank(cell)).count()
}

/// Returns the offset of the first quote that opens a cell but is not closed at the cell's end.
///
/// The csv crate would silently drop such quotes, or take the rest of the file for that cell.
pub fn find_stray_quote(file: DataFile, separator: u8) -> Result<Option<u64>> {
    // `opening_quote` is set from a quoted cell's first byte to its end.
    let mut opening_quote = None;
    let mut is_in_quotes = false;
    let mut is_cell_start = true;
    let mut row_start = 0;
    for (byte, position) in read_bytes(file)?.zip(0..) {
        let byte = byte?;
        let ends_cell = !is_in_quotes && [separator, b'\r', b'\n'].contains(&byte);
        if byte == b'"' && (is_cell_start || opening_quote.is_some()) {
            opening_quote = opening_quote.or(Some(position));
            is_in_quotes = !is_in_quotes;
        } else if ends_cell {
            opening_quote = None;
            if byte != separator {
                row_start = position;
            }
        } else {
            let follows_closing_quote = opening_quote.is_some() && !is_in_quotes;
            if follows_closing_quote || position - row_start > MAX_ROW_BYTES as u64 {
                return Ok(opening_quote);
            }
        }
        is_cell_start = ends_cell;
    }
    Ok(opening_quote.filter(|_| is_in_quotes))
}
