use crate::ops::prelude::*;
use crate::table::template::Template;

/// Keeps the rows for which a condition holds.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Filter {
    /// A Jinja expression, such as `score >= 0.7`.
    r#where: String,
}

impl Operator for Filter {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.filter", [TABLE.input("data")], [TABLE.output("data")])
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

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, condition) = (job.table("data")?, Template::expression(&self.r#where)?);
        let kept = data.map(|row| Ok(condition.holds(&row)?.then_some(row)))?;
        if job.write("data", kept.filter_map(Result::transpose))? == 0 {
            job.note("no row meets the condition");
        }
        Ok(())
    }
}
