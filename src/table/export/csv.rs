//! Writes rows as CSV that is safe to open in a spreadsheet.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use serde_json::Value;

use crate::table::{Row, cell};

/// Writes `columns` of each row. A missing value is an empty cell, and a nested one is JSON.
pub fn write_csv(
    columns: &[String],
    rows: impl Iterator<Item = Result<Row>>,
    out: impl Write,
) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    if !columns.is_empty() {
        writer.write_record(columns.iter().map(|name| escape_formula(name).into_owned()))?;
    }
    for row in rows {
        let row = row?;
        let cells = columns.iter().map(|name| match row.get(name).unwrap_or(&Value::Null) {
            Value::String(text) => escape_formula(text).into_owned(),
            other => cell::display(other).into_owned(),
        });
        writer.write_record(cells)?;
    }
    Ok(writer.flush()?)
}

/// Puts an apostrophe before text that a spreadsheet would otherwise run as a formula.
fn escape_formula(text: &str) -> Cow<'_, str> {
    let is_formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}").into() } else { text.into() }
}
