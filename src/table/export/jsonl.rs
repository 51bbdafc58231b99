//! Writes rows as JSON Lines.

use std::io::Write;

use anyhow::Result;
use serde_json::Value;

use crate::table::Row;

pub fn write_jsonl(rows: impl Iterator<Item = Result<Row>>, mut out: impl Write) -> Result<()> {
    for row in rows {
        writeln!(out, "{}", Value::Object(row?))?;
    }
    Ok(out.flush()?)
}
