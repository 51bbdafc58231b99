//! `countdown.generate` makes random problems for the Countdown arithmetic game.

use std::ops::RangeInclusive;

use crate::ops::prelude::*;
use crate::tasks::countdown::generator::{ProblemRanges, generate_problems};

/// Generates distinct Countdown problems, with the columns `nums` and `target`.
///
/// Each has a solution in which every step gives a whole number.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CountdownGenerate {
    /// The number of problems.
    #[schemars(range(min = 1, max = 100_000_000))]
    count: usize,
    /// How many numbers a problem has, from 3 to 6. A list mixes those sizes evenly.
    #[schemars(length(min = 1), inner(range(min = 3, max = 6)))]
    numbers: Vec<usize>,
    /// The smallest and the largest number.
    #[schemars(inner(range(min = 0, max = 1_000_000)))]
    number_range: [i64; 2],
    /// The smallest and the largest target.
    #[schemars(inner(range(min = 0, max = 1_000_000)))]
    target_range: [i64; 2],
}

impl Default for CountdownGenerate {
    fn default() -> Self {
        Self { count: 1000, numbers: vec![3], number_range: [1, 99], target_range: [10, 100] }
    }
}

impl Operator for CountdownGenerate {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("countdown.generate", [], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        check_range(checker, "number_range", self.number_range);
        check_range(checker, "target_range", self.target_range);
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let ranges = ProblemRanges {
            sizes: &self.numbers,
            numbers: inclusive_range(self.number_range),
            targets: inclusive_range(self.target_range),
        };
        let problems = generate_problems(ranges, job.seed("problems")?);
        let mut writer = job.table_writer("data")?;
        for (done, problem) in (1..=self.count).zip(problems) {
            writer.write(&to_row(problem?)?)?;
            job.progress(done, self.count, "problems", "");
        }
        job.record_metric("rows", writer.finish()? as f64);
        Ok(())
    }
}

fn check_range(checker: &mut ParamChecker, name: &str, [min, max]: [i64; 2]) {
    if min > max {
        checker.fail(name, format!("`{name}` is empty"), format!("write [{max}, {min}]"));
    }
}

fn inclusive_range([min, max]: [i64; 2]) -> RangeInclusive<i64> {
    min..=max
}
