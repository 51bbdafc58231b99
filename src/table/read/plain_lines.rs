//! Copies JSON Lines to a table on all of a stage's threads, for as long as every line is a plain row.
//!
//! Anything else is left to the JSON reader, which alone rewrites numbers and words the errors.

use std::io::BufReader;

use anyhow::Result;
use serde_json::Value;

use super::DataFile;
use crate::table::chunks::{for_each_chunk, read_chunk};
use crate::table::{MAX_ROW_BYTES, Row, TableWriter};

const MAX_CHUNK_BYTES: usize = MAX_ROW_BYTES / 8;

/// How far `copy_plain_lines` got.
#[derive(Default)]
pub struct CopiedRows {
    pub count: usize,
    pub is_whole_file: bool,
}

/// Writes the file's first rows, as `prepare` changes them. It stops before a row for which that
/// gives `None`.
pub fn copy_plain_lines(
    file: DataFile,
    writer: &mut TableWriter,
    prepare: impl Fn(Row) -> Option<Row> + Sync,
) -> Result<CopiedRows> {
    let (text, meter) = file.open()?;
    let mut text = BufReader::new(text);
    let mut is_readable = true;
    let mut is_plain = true;
    let mut count = 0;
    for_each_chunk(
        || {
            meter.reset();
            let chunk = is_readable.then(|| read_chunk(&mut text, MAX_CHUNK_BYTES as u64).ok());
            let chunk = chunk.flatten().filter(|chunk| chunk.len() < MAX_CHUNK_BYTES);
            is_readable = chunk.is_some();
            Ok(chunk.unwrap_or_default())
        },
        |chunk| convert_lines(chunk, &prepare),
        |converted| {
            // A file of one row may be a whole table from pandas.
            let converted = converted.filter(|(_, rows)| count + rows > 1);
            is_plain = converted.is_some();
            if let Some((lines, rows)) = converted {
                writer.write_lines(&lines, rows)?;
                count += rows;
            }
            Ok(is_plain)
        },
    )?;
    Ok(CopiedRows { count, is_whole_file: is_readable && is_plain && count > 0 })
}

/// Returns the chunk's rows as the lines of a stored table, and their number.
fn convert_lines(chunk: &[u8], prepare: impl Fn(Row) -> Option<Row>) -> Option<(Vec<u8>, usize)> {
    let mut lines = Vec::with_capacity(chunk.len());
    let mut count = 0;
    for line in str::from_utf8(chunk).ok()?.lines().filter(|line| !line.is_empty()) {
        let row: Row = serde_json::from_str(line).ok()?;
        if row.values().any(may_be_big_integer) {
            return None;
        }
        serde_json::to_writer(&mut lines, &prepare(row)?).ok()?;
        lines.push(b'\n');
        count += 1;
    }
    Some((lines, count))
}

/// serde_json rounds a whole number beyond 64 bits to a float.
fn may_be_big_integer(value: &Value) -> bool {
    match value {
        Value::Number(number) => number.is_f64() && number.as_f64().is_some_and(|x| x.abs() > 9e18),
        Value::Array(items) => items.iter().any(may_be_big_integer),
        Value::Object(map) => map.values().any(may_be_big_integer),
        _ => false,
    }
}
