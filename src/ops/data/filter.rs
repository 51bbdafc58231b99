//! `data.filter` selects rows with a Jinja expression.

use crate::engine::Source;
use crate::ops::prelude::*;
use crate::table::rewrite::RowEdit;
use crate::table::template::{Template, may_stringify_null};

/// Keeps the rows for which a condition is true.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DataFilter {
    /// The condition, as a Jinja expression such as `score >= 0.7`.
    r#where: String,
}

impl Operator for DataFilter {
    fn spec() -> OperatorSpec {
        let spec = OperatorSpec::new("data.filter", [TABLE.input("data")], [TABLE.output("data")]);
        OperatorSpec { version: 3, ..spec }
    }

    /// Version 1 let a text filter write a null as `None`. Version 2 let `<` and `>` compare a text
    /// with a number.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        let version = if may_stringify_null(&self.r#where) { 2 } else { 1 };
        (!self.r#where.contains(['<', '>'])).then_some(version)
    }

    fn check(&self, checker: &mut ParamChecker) {
        if let Err(error) = Template::expression(&self.r#where) {
            checker.fail(
                "where",
                error.to_string(),
                "a condition looks like `score >= 0.7 and type == 'bridge'`",
            );
        }
    }

    fn is_parallel(&self, _: &[Source]) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let condition = Template::expression(&self.r#where)?;
        let num_kept = job.rewrite("data", &data, |row| {
            let is_kept = row.read_named_in(&self.r#where, |row| condition.is_true_for(row))?;
            Ok(if is_kept { RowEdit::Keep } else { RowEdit::Drop })
        })?;
        if num_kept == 0 {
            job.note("no row meets the condition");
        }
        Ok(())
    }
}
