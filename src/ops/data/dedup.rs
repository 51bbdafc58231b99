//! `data.dedup` removes repeated rows.

use std::collections::HashMap;

use crate::ops::prelude::*;
use crate::table::row_key::{self, CONTEXT_COLUMNS, RowKey};
use crate::text::quoted;

/// Keeps the first of the rows that have the same values in some columns.
///
/// The metric `dropped` counts the others.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataDedup {
    /// The columns to compare. Defaults as in `data.exclude`.
    on: Vec<String>,
}

impl Operator for DataDedup {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.dedup", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let key_columns = row_key::key_columns(&self.on, &[&data])?;
        // These columns may tell two rows apart although the key does not. In `messages`, the key
        // leaves out the last reply.
        let mut others: Vec<&str> =
            if self.on.is_empty() { CONTEXT_COLUMNS.into() } else { vec![] };
        others.extend(key_columns.iter().map(String::as_str).filter(|name| *name == "messages"));
        let first_row = data.first()?.unwrap_or_default();
        others.retain(|name| first_row.contains_key(*name));
        let remark = format!(
            "which were dropped, one of {} differs from the row that was kept",
            quoted(&others)
        );
        let mut notes = RowNotes::default();
        let mut seen = HashMap::new();
        let rows = data.map(|row| {
            let rest = RowKey::from_exact_values(&row, others.iter().copied());
            let num_seen = seen.len();
            let first = *seen.entry(RowKey::from_row(&row, &key_columns)?).or_insert(rest);
            notes.add_if(first != rest, &remark);
            Ok((seen.len() > num_seen).then_some(row))
        })?;
        let num_kept = job.write("data", rows.filter_map(Result::transpose))?;
        job.note_rows(notes);
        let which = format!("with the {} of an earlier row", quoted(&key_columns));
        job.record_dropped(data.count()? - num_kept, &which);
        Ok(())
    }
}
