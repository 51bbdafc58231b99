//! Reads JSON and JSON Lines. Both are read as a series of values, each a row or a list of rows.

mod pandas;
mod python_numbers;

use std::fmt;
use std::io::{BufReader, ErrorKind};

use anyhow::{Result, anyhow};
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use self::python_numbers::{NumberRewriter, Rewrites};
use crate::table::Row;
use crate::table::read::{DataFile, RowSink};
use crate::text::{counted, suggest};

/// Streams the file's rows. If `field` is given, each value is an object with its rows under that key.
pub fn read(file: DataFile, field: Option<&str>, sink: RowSink) -> Result<Vec<String>> {
    // The first row is held back, because a file of one row may be a whole table from pandas.
    let mut first_row = None;
    let mut num_rows = 0;
    let mut rewrites = Rewrites::default();
    read_values(file, field, &mut rewrites, &mut |row| {
        num_rows += 1;
        if num_rows == 1 {
            first_row = Some(row);
            return Ok(());
        }
        first_row.take().into_iter().chain([row]).try_for_each(&mut *sink)
    })?;
    let mut notes = rewrites.notes();
    if let Some(only_row) = first_row {
        let rows = pandas::rows_within(&only_row).inspect(|rows| {
            notes.push(format!(
                "it is read as a table from pandas, with {}",
                counted(rows.len(), "row")
            ))
        });
        rows.unwrap_or(vec![only_row]).into_iter().try_for_each(sink)?;
    }
    Ok(notes)
}

fn read_values(
    file: DataFile,
    field: Option<&str>,
    rewrites: &mut Rewrites,
    sink: RowSink,
) -> Result<()> {
    let (text, meter) = file.open()?;
    let text = NumberRewriter::new(BufReader::new(text), rewrites);
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let mut rows_read = 0;
    let sink: RowSink = &mut |row| {
        meter.reset();
        rows_read += 1;
        sink(row)
    };
    let mut sink_error = None;
    // `end` fails for as long as there is another value to read.
    while json.end().is_err() {
        let visitor = RowVisitor { field, sink, sink_error: &mut sink_error };
        let Err(error) = visitor.deserialize(&mut json) else { continue };
        return Err(match sink_error {
            Some(sink_error) => sink_error,
            None if meter.is_over_limit() => anyhow!(
                "row {}: {error}; split it, or if the rows are inside it, set `field` or save them as JSON Lines",
                rows_read + 1
            ),
            None => add_hint(error),
        });
    }
    Ok(())
}

/// Adds advice to the parse errors that have a usual cause.
fn add_hint(error: serde_json::Error) -> anyhow::Error {
    let message = error.to_string();
    let hint = if message.starts_with("recursion limit") {
        "values may be nested up to 128 deep"
    } else if error.is_eof() || error.io_error_kind() == Some(ErrorKind::UnexpectedEof) {
        "the file is cut short"
    } else if message.starts_with("invalid unicode") {
        "save the file as UTF-8"
    } else if error.is_syntax() {
        "JSON allows no comments, trailing commas, single quotes or text around it"
    } else {
        return error.into();
    };
    anyhow!("{message}; {hint}")
}

/// Passes the rows in one JSON value to the sink as they are parsed, so that a long list is never
/// held in memory.
struct RowVisitor<'a> {
    field: Option<&'a str>,
    sink: RowSink<'a>,
    /// The sink's error is kept here, because serde could carry it only as text.
    sink_error: &'a mut Option<anyhow::Error>,
}

impl RowVisitor<'_> {
    fn emit<E: de::Error>(&mut self, row: Row) -> Result<(), E> {
        (self.sink)(row).map_err(|error| E::custom(self.sink_error.insert(error)))
    }
}

impl<'de> DeserializeSeed<'de> for RowVisitor<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for RowVisitor<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a row as {\"column\": value, …}, or a list of rows")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut rows: A) -> Result<(), A::Error> {
        if self.field.is_some() {
            return Err(de::Error::custom("the file holds a list, so `field` must not be set"));
        }
        while let Some(row) = rows.next_element()? {
            self.emit(row)?;
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<(), A::Error> {
        let Some(field) = self.field else {
            return self.emit(Row::deserialize(MapAccessDeserializer::new(map))?);
        };
        let mut keys = vec![];
        while let Some(key) = map.next_key::<String>()? {
            if key == field {
                map.next_value_seed(RowVisitor {
                    field: None,
                    sink: self.sink,
                    sink_error: self.sink_error,
                })?;
            } else {
                map.next_value::<IgnoredAny>()?;
            }
            keys.push(key);
        }
        if keys.iter().all(|key| key != field) {
            return Err(de::Error::custom(format!(
                "there is no `{field}` ({})",
                suggest(field, keys)
            )));
        }
        Ok(())
    }
}
