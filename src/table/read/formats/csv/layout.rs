//! Detects a CSV file's separator and header, and reads the records below that header.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;

use super::records::{count_filled_cells, is_blank, line_at, line_of, offset_of, read_records};
use crate::table::read::{DataFile, ReadOptions};
use crate::text::shorten;

/// The header is looked for in this many records.
const HEADER_SEARCH_RECORDS: usize = 20;

/// How a CSV file is split into cells, and what its header says.
pub struct CsvLayout {
    pub separator: u8,
    /// Whether double quotes enclose cells.
    pub quoting: bool,
    /// The byte offset at which the header starts.
    pub header_offset: u64,
    /// The header's cells, trimmed. Some may be empty, and the others are distinct.
    pub column_names: Vec<String>,
    /// Whether a space follows each separator in the header. If so, it is dropped from every record.
    has_space_after_separator: bool,
}

/// A record that may be the header, with the separator that it was split by.
struct HeaderCandidate {
    record: StringRecord,
    separator: u8,
}

impl CsvLayout {
    /// Returns `None` if the file has no records.
    pub fn detect(
        file: DataFile,
        default_separator: u8,
        options: ReadOptions,
    ) -> Result<Option<Self>> {
        let separators = match options.separator {
            Some(separator) if separator.is_ascii() => vec![separator as u8],
            Some(separator) => bail!("`separator` is {separator}, and must be an ASCII character"),
            None => vec![default_separator, b';', b'\t', b','],
        };
        let quoting = !options.literal_quotes;
        let candidate = find_header(file, &separators, quoting, options.header_row)?;
        let Some(HeaderCandidate { record: header, separator }) = candidate else {
            return Ok(None);
        };
        let column_names: Vec<String> = header.iter().map(|name| name.trim().to_owned()).collect();
        let mut seen = HashSet::new();
        for name in &column_names {
            ensure!(
                name.is_empty() || seen.insert(name),
                "the header on line {} has `{name}` twice; rename one, or set `header_row`",
                line_of(file, &header)
            );
        }
        let has_space_after_separator =
            header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(' '));
        Ok(Some(Self {
            separator,
            quoting,
            header_offset: offset_of(&header),
            column_names,
            has_space_after_separator,
        }))
    }

    /// Returns the records below the header. Each must have a cell for every named column, and no
    /// value beyond the header's last cell.
    pub fn data_records(
        &self,
        file: DataFile,
    ) -> Result<impl Iterator<Item = Result<StringRecord>>> {
        let width = self.column_names.len();
        let last_named = self.column_names.iter().rposition(|name| !name.is_empty());
        let min_cells = last_named.map_or(0, |index| index + 1);
        let records = read_records(file, self.separator, self.quoting)?.filter(|record| {
            !record.as_ref().is_ok_and(|record| offset_of(record) <= self.header_offset)
        });
        Ok(records.map(move |record| {
            let record = record?;
            ensure!(
                record.len() >= min_cells && record.iter().skip(width).all(is_blank),
                "line {} has {} cells, but the header on line {} has {width}; give every row that \
                 many, with double quotes around text that holds `{}`, or set `separator` or \
                 `header_row`. Its first cell is: {}",
                line_of(file, &record),
                record.len(),
                line_at(file, self.header_offset),
                char::from(self.separator).escape_default(),
                shorten(&record[0], 40)
            );
            Ok(if self.has_space_after_separator { strip_spaces(&record) } else { record })
        }))
    }
}

/// Tries each separator, and returns the header that comes earliest in the file. A tie goes to the
/// earlier separator. If no separator gives a header, the file has one column under its first record.
fn find_header(
    file: DataFile,
    separators: &[u8],
    quoting: bool,
    header_row: Option<usize>,
) -> Result<Option<HeaderCandidate>> {
    let first_line = header_row.unwrap_or(1) as u64;
    let max_candidates = if header_row.is_some() { 1 } else { HEADER_SEARCH_RECORDS };
    let mut earliest: Option<HeaderCandidate> = None;
    let mut first_record = None;
    for &separator in separators {
        let top_records = read_records(file, separator, quoting)?
            .skip_while(|record| {
                record.as_ref().is_ok_and(|record| line_of(file, record) < first_line)
            })
            .take(HEADER_SEARCH_RECORDS)
            .collect::<Result<Vec<_>>>()?;
        let candidate =
            |record: &StringRecord| HeaderCandidate { record: record.clone(), separator };
        if first_record.is_none() {
            first_record = top_records.first().map(candidate);
        }
        let Some(header) = header_among(file, &top_records, max_candidates) else { continue };
        let is_earliest = earliest
            .as_ref()
            .is_none_or(|other| line_of(file, header) < line_of(file, &other.record));
        if is_earliest {
            earliest = Some(candidate(header));
        }
    }
    Ok(earliest.or(first_record))
}

/// Returns the first record that has several values, provided that any records above it are titles.
fn header_among<'a>(
    file: DataFile,
    records: &'a [StringRecord],
    max_candidates: usize,
) -> Option<&'a StringRecord> {
    let index =
        records.iter().take(max_candidates).position(|record| count_filled_cells(record) > 1)?;
    let header = &records[index];
    if index == 0 {
        return Some(header);
    }
    // The file may instead have one column, with a separator in the text of this record. It is the
    // header only if nine in ten of the records below it are as wide.
    let below = &records[index + 1..];
    let num_as_wide = below.iter().filter(|record| record.len() == header.len()).count();
    let is_header = !is_column_name(file, &records[0], &records[1])
        && !below.is_empty()
        && num_as_wide * 10 >= below.len() * 9;
    is_header.then_some(header)
}

/// Returns whether `record` names a single column, and so is not a title. It must be one word, with
/// no empty cells beside it and no blank line between it and `next`.
fn is_column_name(file: DataFile, record: &StringRecord, next: &StringRecord) -> bool {
    line_of(file, record) + 1 == line_of(file, next)
        && record.len() == 1
        && !record[0].trim().contains(' ')
}

/// Removes one space after each separator.
fn strip_spaces(record: &StringRecord) -> StringRecord {
    let cells = record.iter().enumerate().map(|(index, cell)| match index {
        0 => cell,
        _ => cell.strip_prefix(' ').unwrap_or(cell),
    });
    let mut stripped: StringRecord = cells.collect();
    stripped.set_position(record.position().cloned());
    stripped
}
