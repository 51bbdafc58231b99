//! The records of a CSV file, and where in it they are.

use std::io::{BufReader, Read};

use anyhow::{Result, anyhow};
use csv::{ReaderBuilder, StringRecord};

use super::file::File;
use crate::table::MOST_IN_A_ROW;

/// The rows that are not blank.
pub fn records(
    file: File,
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
    let next = move || {
        let (start, record) = (records.reader().position().byte(), records.next()?);
        let record = record.map_err(|error| match error.kind() {
            csv::ErrorKind::Utf8 { .. } => {
                anyhow!("line {} is not UTF-8; save the file as \"CSV UTF-8\", or if it is compressed, set `gzip`", line(file, start))
            }
            _ if meter.is_over() => anyhow!(
                "line {}: {error}; look there for a quote that is never closed, or split the row",
                line(file, start)
            ),
            _ => anyhow!("it cannot be read as CSV: {error}"),
        });
        meter.reset();
        Some(record)
    };
    Ok(std::iter::from_fn(next)
        .filter(|record| !record.as_ref().is_ok_and(|record| filled(record) == 0)))
}

/// Every byte, with no limit on a row.
fn bytes(file: File) -> Result<impl Iterator<Item = std::io::Result<u8>>> {
    let (text, meter) = file.open()?;
    Ok(BufReader::new(text).bytes().inspect(move |_| meter.reset()))
}

pub fn start(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::byte)
}

/// The line of the record that starts at a byte. csv's own count stops short of the line breaks before
/// a record, which are blank lines and the second half of a CRLF.
pub fn line(file: File, start: u64) -> u64 {
    let bytes = bytes(file).into_iter().flatten();
    let (mut line, mut previous) = (1, 0);
    for (byte, place) in bytes.map_while(Result::ok).zip(0..) {
        if place >= start && !b"\r\n".contains(&byte) {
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

pub fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !is_blank(cell)).count()
}

/// Where a cell opens a quote that does not close at its end. csv would drop the quotes, or take the
/// rest of the file for that cell.
pub fn stray_quote(file: File, separator: u8) -> Result<Option<u64>> {
    let (mut opened, mut is_inside, mut starts_cell, mut row_start) = (None, false, true, 0);
    for (byte, place) in bytes(file)?.zip(0..) {
        let byte = byte?;
        let ends_cell = !is_inside && [separator, b'\r', b'\n'].contains(&byte);
        if byte == b'"' && (starts_cell || opened.is_some()) {
            (opened, is_inside) = (opened.or(Some(place)), !is_inside);
        } else if ends_cell {
            opened = None;
            row_start = if byte == separator { row_start } else { place };
        } else if (opened.is_some() && !is_inside) || place - row_start > MOST_IN_A_ROW as u64 {
            return Ok(opened);
        }
        starts_cell = ends_cell;
    }
    Ok(opened.filter(|_| is_inside))
}
