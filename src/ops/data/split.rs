use std::collections::BTreeMap;

use crate::engine::OutputPort;
use crate::ops::prelude::*;
use crate::pipeline::{NAME_RULE, is_name};
use crate::table::split::assign_parts;

/// Deals the rows at random into parts, each of which is an output: `STAGE.PART`. Rows keep their order.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Split {
    /// Each part's share: fractions that add up to 1, or a ratio of whole numbers.
    #[schemars(extend("minProperties" = 1))]
    parts: BTreeMap<String, f64>,
    /// Rows that agree on these columns go to the same part.
    #[serde(default)]
    group_by: Vec<String>,
    /// Each value of these columns is dealt in the same shares.
    #[serde(default)]
    stratify: Vec<String>,
}

impl Operator for Split {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.split", [TABLE.input("data")], [])
    }

    fn outputs(&self) -> Option<Vec<OutputPort>> {
        Some(self.parts.keys().map(|name| TABLE.output(name.clone())).collect())
    }

    fn check(&self, checker: &mut ParamChecker) {
        if let Some(name) = self.parts.keys().find(|name| !is_name(name)) {
            checker.fail("parts", format!("a part cannot be called `{name}`"), NAME_RULE);
        }
        let total: f64 = self.parts.values().sum();
        if self.parts.values().any(|&share| share <= 0.0) {
            checker.fail(
                "parts",
                "every share must be more than 0",
                "leave out a part that gets no rows",
            );
        } else if (total - 1.0).abs() > 0.011
            && self.parts.values().any(|share| share.fract() != 0.0)
        {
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
        let parts = assign_parts(
            &data,
            &Vec::from_iter(self.parts.values().copied()),
            &self.group_by,
            &self.stratify,
            job.seed("split")?,
        )?;
        let mut writers =
            self.parts.keys().map(|name| job.writer(name)).collect::<Result<Vec<_>>>()?;
        data.rows()?.zip(&parts).try_for_each(|(row, &part)| writers[part].write(&row?))?;
        job.metric("rows", parts.len() as f64);
        for (name, writer) in self.parts.keys().zip(writers) {
            let rows = writer.finish()?;
            job.metric(format!("{name}/rows"), rows as f64);
            if rows == 0 {
                job.note(format!("the part `{name}` got no rows"));
            }
        }
        Ok(())
    }
}
