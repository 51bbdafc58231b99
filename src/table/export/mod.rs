//! Writing a table in formats that other tools read.

mod parquet;

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use serde_json::Value;

pub use self::parquet::write_parquet;
use super::{Row, cell};

pub fn write_jsonl(rows: impl Iterator<Item = Result<Row>>, mut out: impl Write) -> Result<()> {
    for row in rows {
        writeln!(out, "{}", Value::Object(row?))?;
    }
    Ok(out.flush()?)
}

pub fn write_csv(
    columns: &[String],
    rows: impl Iterator<Item = Result<Row>>,
    out: impl Write,
) -> Result<()> {
    let mut csv = csv::Writer::from_writer(out);
    if !columns.is_empty() {
        csv.write_record(columns.iter().map(|name| inert(name).into_owned()))?;
    }
    for row in rows {
        let row = row?;
        csv.write_record(columns.iter().map(|name| match row.get(name).unwrap_or(&Value::Null) {
            Value::String(text) => inert(text).into_owned(),
            other => cell::display(other).into_owned(),
        }))?;
    }
    Ok(csv.flush()?)
}

/// Text that a spreadsheet would run as a formula gets the apostrophe that marks it as text.
fn inert(text: &str) -> Cow<'_, str> {
    let is_formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}").into() } else { text.into() }
}
