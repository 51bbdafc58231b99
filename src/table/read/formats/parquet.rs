//! Reads Parquet files. Their lists and structs become JSON arrays and objects.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use serde_json::Value;

use crate::table::read::{DataFile, RowSink};
use crate::table::{MAX_ROW_BYTES, Row, RowNotes, cell};

/// Converts the fields of one cell, and keeps track of their size and of what had to change.
#[derive(Default)]
struct CellReader {
    bytes: usize,
    /// Each remark follows the column's name.
    remarks: BTreeSet<&'static str>,
}

pub fn read(file: DataFile, sink: RowSink) -> Result<Vec<String>> {
    ensure!(!file.is_gzip, "Parquet is compressed already; unpack it with gunzip");
    let reader = SerializedFileReader::new(fs_err::File::open(file.path)?.into_file())
        .context("it is not a whole Parquet file")?;
    let mut notes = RowNotes::default();
    for (fields, number) in reader.get_row_iter(None)?.zip(1usize..) {
        let fields = fields.with_context(|| format!("row {number}"))?;
        let mut row = Row::new();
        let mut bytes = 0;
        for (name, field) in fields.get_column_iter() {
            let mut cell = CellReader::default();
            let earlier = row.insert(name.clone(), cell.convert(field));
            ensure!(earlier.is_none(), "two columns are called `{name}`; rename one");
            cell.remarks.iter().for_each(|remark| notes.add(&format!("`{name}` {remark}")));
            bytes += cell.bytes;
        }
        ensure!(
            bytes <= MAX_ROW_BYTES,
            "row {number} is over {} MB; split it",
            MAX_ROW_BYTES >> 20
        );
        sink(row)?;
    }
    Ok(notes.into_notes().collect())
}

impl CellReader {
    fn convert(&mut self, field: &Field) -> Value {
        let value = match field {
            Field::Group(row) => {
                row.get_column_iter().map(|(name, field)| (name, self.convert(field))).collect()
            }
            Field::ListInternal(list) => {
                list.elements().iter().map(|field| self.convert(field)).collect()
            }
            Field::MapInternal(map) => (map.entries().iter())
                .map(|(key, field)| {
                    (cell::display(&self.convert(key)).into_owned(), self.convert(field))
                })
                .collect(),
            Field::Bytes(bytes) => bytes.as_utf8().map(Value::from).unwrap_or_else(|_| {
                self.remarks.insert("holds bytes that are not text, which are read as Base64");
                field.to_json_value()
            }),
            // Widened through its digits, a 32-bit 0.7 stays 0.7, and is not just below it.
            Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
            other => other.to_json_value(),
        };
        if value.is_null() && *field != Field::Null {
            self.remarks.insert("holds NaN or infinity, which is read as null");
        }
        self.bytes += value.as_str().map_or(2, str::len);
        value
    }
}
