//! Writes rows as CSV that is safe to open in a spreadsheet.

use std::borrow::Cow;
use std::io::Write;

use anyhow::Result;
use serde_json::Value;

use crate::table::{Row, cell};
use crate::text::counted;

/// Writes `columns` of each row. A missing value is an empty cell, and a nested one is JSON.
/// Returns a note for the user if it had to change any text.
pub fn write_csv(
    columns: &[String],
    rows: impl Iterator<Item = Result<Row>>,
    out: impl Write,
) -> Result<Option<String>> {
    let mut writer = csv::Writer::from_writer(out);
    let mut num_escaped = 0;
    let mut escape = |text: &str| {
        let escaped = escape_formula(text).into_owned();
        num_escaped += usize::from(escaped.len() > text.len());
        escaped
    };
    if !columns.is_empty() {
        writer.write_record(columns.iter().map(|name| escape(name)))?;
    }
    for row in rows {
        let row = row?;
        let cells = columns.iter().map(|name| match row.get(name).unwrap_or(&Value::Null) {
            Value::String(text) => escape(text),
            other => cell::display(other).into_owned(),
        });
        writer.write_record(cells)?;
    }
    writer.flush()?;
    Ok((num_escaped > 0).then(|| {
        format!(
            "{} got a leading `'`, so that a spreadsheet does not run it as a formula; JSON Lines and \
             Parquet keep text exactly",
            counted(num_escaped, "cell")
        )
    }))
}

/// Puts an apostrophe before text that a spreadsheet would otherwise run as a formula.
fn escape_formula(text: &str) -> Cow<'_, str> {
    let is_formula =
        text.starts_with(['=', '+', '-', '@', '\t', '\r']) && text.parse::<f64>().is_err();
    if is_formula { format!("'{text}").into() } else { text.into() }
}
