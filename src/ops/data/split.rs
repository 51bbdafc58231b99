//! `data.split` divides a table into random parts, such as a training set and a test set.

use std::collections::BTreeMap;

use crate::engine::OutputPort;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_valid_name};
use crate::table::split::assign_parts;

/// Fractions may miss a total of 1 by this much, so that three parts of 0.33 are accepted.
const TOTAL_TOLERANCE: f64 = 0.011;

/// Splits the rows at random into named parts.
///
/// Each part is an output, `STAGE.PART`. Rows keep their order.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DataSplit {
    /// The size of each part: fractions that add up to 1, or a ratio of whole numbers.
    #[schemars(extend("minProperties" = 1))]
    parts: BTreeMap<String, f64>,
    /// Rows with the same values in these columns go to the same part.
    #[serde(default)]
    group_by: Vec<String>,
    /// Each value of these columns is split in the same proportions.
    #[serde(default)]
    stratify: Vec<String>,
}

impl Operator for DataSplit {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.split", [TABLE.input("data")], [])
    }

    fn outputs(&self) -> Option<Vec<OutputPort>> {
        Some(self.parts.keys().map(|name| TABLE.output(name.clone())).collect())
    }

    fn check(&self, checker: &mut ParamChecker) {
        if let Some(name) = self.parts.keys().find(|name| !is_valid_name(name)) {
            checker.fail("parts", format!("a part cannot be called `{name}`"), NAME_RULE);
        }
        let total: f64 = self.parts.values().sum();
        let has_fractions = self.parts.values().any(|share| share.fract() != 0.0);
        if self.parts.values().any(|&share| share <= 0.0) {
            checker.fail(
                "parts",
                "every share must be more than 0",
                "leave out a part that gets no rows",
            );
        } else if has_fractions && (total - 1.0).abs() > TOTAL_TOLERANCE {
            checker.fail(
                "parts",
                format!("the shares add up to {total:.3}"),
                "make them add up to 1, or give a ratio of whole numbers",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let shares: Vec<f64> = self.parts.values().copied().collect();
        let part_of_row =
            assign_parts(&data, &shares, &self.group_by, &self.stratify, job.seed("split")?)?;

        let mut writers =
            self.parts.keys().map(|name| job.table_writer(name)).collect::<Result<Vec<_>>>()?;
        let mut parts = part_of_row.iter();
        data.for_each_line(|line| {
            writers[*parts.next().context("the table grew while it was read")?].write_lines(line, 1)
        })?;

        job.record_metric("rows", part_of_row.len() as f64);
        for (name, writer) in self.parts.keys().zip(writers) {
            let num_rows = writer.finish()?;
            job.record_metric(format!("{name}/rows"), num_rows as f64);
            if num_rows == 0 {
                job.note(format!("the part `{name}` got no rows"));
            }
        }
        Ok(())
    }
}
