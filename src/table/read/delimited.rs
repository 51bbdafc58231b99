//! CSV and TSV. A column is typed only if all of its cells are: `007` or `NA` keeps it text.

use std::io::{BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord};
use serde_json::Value;

use super::{Options, Sink};
use crate::text::{self, shorten, suggest};

/// The header is looked for in this many rows.
const HEADER_SEARCH: usize = 20;

pub fn read(path: &Path, usual: u8, options: Options, sink: Sink) -> Result<()> {
    let Some(layout) = Layout::find(path, usual, options)? else { return Ok(()) };
    if let Some(unknown) = options.text_columns.iter().find(|name| !layout.names.contains(name)) {
        bail!(
            "`text_columns` names `{unknown}`, which the header lacks; {}",
            suggest(unknown, &layout.names)
        );
    }
    let initial = |name| if options.text_columns.contains(name) { Kind::Text } else { Kind::Empty };
    let mut kinds: Vec<Kind> = layout.names.iter().map(initial).collect();
    for record in layout.body(path)? {
        kinds.iter_mut().zip(&record?).for_each(|(kind, cell)| *kind = kind.with(cell));
    }
    for record in layout.body(path)? {
        let record = record?;
        let columns = layout.names.iter().zip(&kinds).enumerate();
        // Spreadsheets leave columns with neither a name nor a value.
        let used = columns.filter(|(_, (name, kind))| !name.is_empty() || **kind != Kind::Empty);
        let cells = used.map(|(index, (name, kind))| {
            let name = if name.is_empty() { format!("column_{}", index + 1) } else { name.clone() };
            (name, kind.value(record.get(index).unwrap_or_default()))
        });
        sink(cells.collect())?;
    }
    Ok(())
}

struct Layout {
    separator: u8,
    header_start: u64,
    names: Vec<String>,
}

impl Layout {
    /// The header is the first row that is not a title: a lone cell above wider rows. The separator
    /// is the first of the usual one, semicolon, tab and comma that splits it.
    fn find(path: &Path, usual: u8, options: Options) -> Result<Option<Self>> {
        let separators = match options.separator {
            Some(separator) if separator.is_ascii() => vec![separator as u8],
            Some(separator) => bail!("`separator` is {separator}, and must be an ASCII character"),
            None => vec![usual, b';', b'\t', b','],
        };
        let first_line = options.header_row.unwrap_or(1) as u64;
        let mut found: Option<(StringRecord, u8)> = None;
        let mut lone = None;
        for separator in separators {
            let from_header = records(path, separator)?.skip_while(|record| {
                record.as_ref().is_ok_and(|record| line(path, start(record)) < first_line)
            });
            let top = from_header.take(HEADER_SEARCH).collect::<Result<Vec<_>>>()?;
            lone = lone.or(top.first().map(|first| (first.clone(), separator)));
            let searched = if options.header_row.is_some() { 1 } else { HEADER_SEARCH };
            let Some(place) = top.iter().take(searched).position(|record| filled(record) > 1)
            else {
                continue;
            };
            // In a file of one column, a comma in the text does not make that row a header.
            let fits = |record: &&StringRecord| record.len() == top[place].len();
            let below = &top[place + 1..];
            let is_header = place == 0
                || (!below.is_empty() && below.iter().filter(fits).count() * 10 >= below.len() * 9);
            if is_header
                && found.as_ref().is_none_or(|(earlier, _)| {
                    line(path, start(&top[place])) < line(path, start(earlier))
                })
            {
                found = Some((top[place].clone(), separator));
            }
        }
        let Some((header, separator)) = found.or(lone) else { return Ok(None) };
        let names: Vec<String> = header.iter().map(|name| name.trim().to_owned()).collect();
        let repeated = names
            .iter()
            .enumerate()
            .find(|&(index, name)| !name.is_empty() && names[..index].contains(name));
        if let Some((_, name)) = repeated {
            bail!(
                "the header on line {} has `{name}` twice; rename one, or set `header_row`",
                line(path, start(&header))
            );
        }
        Ok(Some(Self { separator, header_start: start(&header), names }))
    }

    fn body(&self, path: &Path) -> Result<impl Iterator<Item = Result<StringRecord>>> {
        let below = |record: &Result<StringRecord>| {
            !record.as_ref().is_ok_and(|record| start(record) <= self.header_start)
        };
        let width = self.names.len();
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok(records(path, self.separator)?.filter(below).map(move |record| {
            let record = record?;
            ensure!(
                record.len() >= named && record.iter().skip(width).all(is_blank),
                "line {} has {} cells, but the header on line {} has {width}; put text that holds `{}` in double quotes, \
                 or set `separator` or `header_row`. The line begins: {}",
                line(path, start(&record)),
                record.len(),
                line(path, self.header_start),
                char::from(self.separator).escape_default(),
                shorten(&record[0], 40)
            );
            Ok(record)
        }))
    }
}

/// The rows that are not blank.
fn records(path: &Path, separator: u8) -> Result<impl Iterator<Item = Result<StringRecord>>> {
    let reader = ReaderBuilder::new()
        .delimiter(separator)
        .has_headers(false)
        .flexible(true)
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

fn start(record: &StringRecord) -> u64 {
    record.position().map_or(0, csv::Position::byte)
}

/// The line of the record that starts at a byte. csv's own count stops short of the line breaks before
/// a record, which are blank lines and the second half of a CRLF.
fn line(path: &Path, start: u64) -> u64 {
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

fn is_blank(cell: &str) -> bool {
    cell.trim().is_empty()
}

fn filled(record: &StringRecord) -> usize {
    record.iter().filter(|cell| !is_blank(cell)).count()
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Empty,
    Number,
    Flag,
    Nested,
    Text,
}

impl Kind {
    fn with(self, cell: &str) -> Self {
        if self == Self::Text || is_blank(cell) {
            return self;
        }
        let own = match typed(cell) {
            Some(Value::Number(_)) => Self::Number,
            Some(Value::Bool(_)) => Self::Flag,
            Some(_) => Self::Nested,
            None => Self::Text,
        };
        if self == Self::Empty || self == own { own } else { Self::Text }
    }

    fn value(self, cell: &str) -> Value {
        match self {
            Self::Empty | Self::Text => cell.replace("\r\n", "\n").into(),
            _ => typed(cell).unwrap_or(Value::Null),
        }
    }
}

fn typed(cell: &str) -> Option<Value> {
    let cell = cell.trim();
    if let Some(flag) =
        [false, true].into_iter().find(|flag| cell.eq_ignore_ascii_case(&flag.to_string()))
    {
        return Some(flag.into());
    }
    match serde_json::from_str(cell).ok()? {
        Value::Null | Value::String(_) => None,
        // An id too long for an integer would lose digits as a float.
        Value::Number(number) if number.is_f64() && !cell.contains(['.', 'e', 'E']) => None,
        value => Some(value),
    }
}
