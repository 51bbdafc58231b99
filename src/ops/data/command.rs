//! `data.command` passes a table through the user's own program.

use crate::engine::{Source, SourceResolver};
use crate::inference::bases;
use crate::ops::prelude::*;
use crate::program::{ProgramConfig, RunningProgram};
use crate::text::shorten;

/// Passes each row through your own program.
///
/// The program reads one JSON row a line, and answers each with one line: a row, or a list of rows,
/// which may be empty. It runs only with `--allow-commands`.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct DataCommand {
    /// The program and its arguments. It starts in the pipeline's folder, with no shell.
    #[schemars(length(min = 1))]
    run: Vec<String>,
    /// Further files or globs that the program reads. The stage reruns when one of them changes, or
    /// an argument that is a file.
    #[serde(default)]
    files: Vec<String>,
    /// The seconds to wait for each reply. Defaults to 120.
    #[serde(default)]
    #[schemars(extend("exclusiveMinimum" = 0, "x-execution-only" = true))]
    timeout: Option<f64>,
}

impl Operator for DataCommand {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.command", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        self.program().check(checker, "");
    }

    fn commands(&self) -> Vec<Vec<String>> {
        vec![self.run.clone()]
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        self.program().sources(resolver, "")
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let table = job.table("data")?;
        let total = table.count()?;
        let mut writer = job.table_writer("data")?;
        // The program may need the memory for a model of its own.
        bases::release_idle();
        let mut program = self.program().start(job, "")?;
        program.send_last(&table)?;
        for index in 0..total {
            for row in next_rows(&mut program).with_context(|| table.describe_row(index))? {
                writer.write(&row)?;
            }
            job.progress(index + 1, total, "rows", "");
        }
        program.finish()?;
        job.record_metric("rows", writer.finish()? as f64);
        Ok(())
    }
}

impl DataCommand {
    fn program(&self) -> ProgramConfig {
        ProgramConfig { run: self.run.clone(), files: self.files.clone(), timeout: self.timeout }
    }
}

/// Reads the next reply, which must be a row or a list of rows.
fn next_rows(program: &mut RunningProgram) -> Result<Vec<Row>> {
    let items = match program.next_reply()? {
        Value::Array(items) => items,
        single => vec![single],
    };
    let as_row = |item| match item {
        Value::Object(row) => Ok(row),
        other => Err(program.error(format!(
            "it answered {} in place of a row; \
             answer with a JSON object, a list of them, or [] to drop the row",
            shorten(&other.to_string(), 80)
        ))),
    };
    items.into_iter().map(as_row).collect()
}
