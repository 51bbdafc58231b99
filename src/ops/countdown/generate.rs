use crate::ops::prelude::*;
use crate::tasks::countdown::generator::{Ranges, problems};

/// Makes distinct Countdown problems that can be solved in whole steps: `nums` and `target`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Generate {
    /// How many problems.
    #[schemars(range(min = 1, max = 100_000_000))]
    count: usize,
    /// How many numbers a problem has, from 3 to 6. A list mixes sizes evenly.
    #[schemars(length(min = 1), inner(range(min = 3, max = 6)))]
    numbers: Vec<usize>,
    /// The least and the greatest number.
    #[schemars(inner(range(min = 0, max = 1_000_000)))]
    number_range: [i64; 2],
    /// The least and the greatest target.
    #[schemars(inner(range(min = 0, max = 1_000_000)))]
    target_range: [i64; 2],
}

impl Default for Generate {
    fn default() -> Self {
        Self { count: 1000, numbers: vec![3], number_range: [1, 99], target_range: [10, 100] }
    }
}

impl Operator for Generate {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("countdown.generate", [], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        for (name, [least, greatest]) in
            [("number_range", self.number_range), ("target_range", self.target_range)]
        {
            if least > greatest {
                checker.fail(
                    name,
                    format!("`{name}` is empty"),
                    format!("write [{greatest}, {least}]"),
                );
            }
        }
    }

    fn uses_seed(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let [numbers, targets] =
            [self.number_range, self.target_range].map(|[least, greatest]| least..=greatest);
        let problems =
            problems(Ranges { sizes: &self.numbers, numbers, targets }, job.seed("problems")?);
        let mut writer = job.writer("data")?;
        for (done, problem) in (1..=self.count).zip(problems) {
            writer.write(&to_row(problem?)?)?;
            job.progress(done, self.count, "problems", "");
        }
        job.metric("rows", writer.finish()? as f64);
        Ok(())
    }
}
