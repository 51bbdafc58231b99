//! `data.dedup` removes repeated rows.

use std::collections::HashSet;

use crate::ops::prelude::*;
use crate::table::row_key::{self, RowKey};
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
        let mut seen = HashSet::new();
        let rows =
            data.map(|row| Ok(seen.insert(RowKey::from_row(&row, &key_columns)?).then_some(row)))?;
        let num_kept = job.write("data", rows.filter_map(Result::transpose))?;
        let which = format!("with the {} of an earlier row", quoted(&key_columns));
        job.record_dropped(data.count()? - num_kept, &which);
        Ok(())
    }
}
