//! `data.exclude` removes the rows of one table that also occur in another.

use std::collections::HashSet;

use crate::ops::prelude::*;
use crate::table::row_key::{self, RowKey};

/// Drops the rows that are also in `other`, to keep test problems out of training.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataExclude {
    /// The columns to compare. Defaults to the first of these that both tables have: `nums` (in any
    /// order) and `target`, `question`, `prompt`, `messages`, `text`.
    on: Vec<String>,
}

impl Operator for DataExclude {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "data.exclude",
            [TABLE.input("data"), TABLE.input("other")],
            [TABLE.output("data")],
        )
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let other = job.table("other")?;
        let key_columns = row_key::key_columns(&self.on, &[&data, &other])?;
        let excluded_keys: HashSet<RowKey> =
            other.map(|row| RowKey::from_row(&row, &key_columns))?.collect::<Result<_>>()?;
        let rows = data.map(|row| {
            let is_kept = !excluded_keys.contains(&RowKey::from_row(&row, &key_columns)?);
            Ok(is_kept.then_some(row))
        })?;
        let num_kept = job.write("data", rows.filter_map(Result::transpose))?;
        job.record_metric("excluded", (data.count()? - num_kept) as f64);
        Ok(())
    }
}
