//! JSON and JSON Lines, which are one format here: a run of values, each a row or a list of rows.

use std::fmt;
use std::io::{BufReader, ErrorKind};

use anyhow::{Result, bail};
use serde::Deserialize;
use serde::de::value::MapAccessDeserializer;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::Sink;
use super::file::File;
use crate::table::Row;
use crate::text::suggest;

pub fn read(file: File, field: Option<&str>, sink: Sink) -> Result<()> {
    let ((text, meter), mut rows) = (file.open()?, 0);
    let mut json = serde_json::Deserializer::from_reader(BufReader::new(text));
    let sink: Sink = &mut |row| {
        meter.reset();
        rows += 1;
        sink(row)
    };
    let mut failure = None;
    // `end` fails for as long as there is another value to read.
    while json.end().is_err() {
        if let Err(error) = (Rows { field, sink, failure: &mut failure }).deserialize(&mut json) {
            match failure {
                Some(failure) => return Err(failure),
                None if meter.is_over() => {
                    bail!(
                        "row {}: {error}; split it, or if the rows are inside it, set `field`",
                        rows + 1
                    )
                }
                None if error.to_string().starts_with("recursion limit") => {
                    bail!("{error}; values may be nested up to 128 deep")
                }
                None if error.is_eof()
                    || error.io_error_kind() == Some(ErrorKind::UnexpectedEof) =>
                {
                    bail!("{error}; the file is cut short")
                }
                None if error.to_string().starts_with("invalid unicode") => {
                    bail!("{error}; save the file as UTF-8")
                }
                None if error.is_syntax() => {
                    bail!("{error}; JSON allows no NaN, comments, single quotes or text around it")
                }
                None => bail!(error),
            }
        }
    }
    Ok(())
}

struct Rows<'a> {
    field: Option<&'a str>,
    sink: Sink<'a>,
    /// The sink's own error, which serde could carry only as text.
    failure: &'a mut Option<anyhow::Error>,
}

impl Rows<'_> {
    fn emit<E: de::Error>(&mut self, row: Row) -> Result<(), E> {
        (self.sink)(row).map_err(|error| E::custom(self.failure.insert(error)))
    }
}

impl<'de> DeserializeSeed<'de> for Rows<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, json: D) -> Result<(), D::Error> {
        json.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Rows<'_> {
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
                map.next_value_seed(Rows { field: None, sink: self.sink, failure: self.failure })?;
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
