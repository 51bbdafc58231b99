use std::collections::HashSet;

use crate::ops::prelude::*;
use crate::table::identity::{self, RowKey};

/// Drops the rows that are also in `other`, to keep test problems out of training.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Exclude {
    /// The columns to compare. Unset: `nums` (in any order) and `target`, else `question`, `prompt`, `messages` or `text`.
    on: Vec<String>,
}

impl Operator for Exclude {
    fn spec() -> OperatorSpec {
        OperatorSpec::new(
            "data.exclude",
            [TABLE.input("data"), TABLE.input("other")],
            [TABLE.output("data")],
        )
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, other) = (job.table("data")?, job.table("other")?);
        let on = identity::columns(&self.on, &[&data, &other])?;
        let barred: HashSet<RowKey> =
            other.map(|row| RowKey::of(&row, &on))?.collect::<Result<_>>()?;
        let kept =
            data.map(|row| Ok((!barred.contains(&RowKey::of(&row, &on)?)).then_some(row)))?;
        let kept = job.write("data", kept.filter_map(Result::transpose))?;
        job.metric("excluded", (data.count()? - kept) as f64);
        Ok(())
    }
}
