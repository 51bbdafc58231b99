//! The records of a CSV file, and where in it they are.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};
use csv::{ReaderBuilder, StringRecord};

use crate::text;

/// The rows that are not blank.
pub fn records(
    path: &Path,
    separator: u8,
    quoting: bool,
) -> Result<impl Iterator<Item = Result<StringRecord>>> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
        .quoting(quoting)
        .from_reader(text::open(path)?);
    let records = reader
        .into_records()
        .filter(|record| !record.as_ref().is_ok_and(|record| filled(record) == 0));
    Ok(records.map(|record| match record {
        Err(error) if matches!(error.kind(), csv::ErrorKind::Utf8 { .. }) => Err(anyhow!(
            "line {} is not UTF-8; save the file as \"CSV UTF-8\"",
            line(path, error.position().map_or(0, csv::Position::byte))
        )),
        other => other.context("it cannot be read as CSV"),
    }))
}

pub fn start(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::byte)
}

/// The line of the record that starts at a byte. csv's own count stops short of the line breaks before
/// a record, which are blank lines and the second half of a CRLF.
pub fn line(path: &Path, start: u64) -> u64 {
    let bytes = text::open(path).into_iter().flat_map(|text| BufReader::new(text).bytes());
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
pub fn stray_quote(path: &Path, separator: u8) -> Result<Option<u64>> {
    let (mut opened, mut is_inside, mut starts_cell) = (None, false, true);
    for (byte, place) in BufReader::new(text::open(path)?).bytes().zip(0..) {
        let byte = byte?;
        let ends_cell = !is_inside && [separator, b'\r', b'\n'].contains(&byte);
        if byte == b'"' && (starts_cell || opened.is_some()) {
            (opened, is_inside) = (opened.or(Some(place)), !is_inside);
        } else if ends_cell {
            opened = None;
        } else if opened.is_some() && !is_inside {
            return Ok(opened);
        }
        starts_cell = ends_cell;
    }
    Ok(opened.filter(|_| is_inside))
}
