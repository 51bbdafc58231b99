//! `countdown.traces` writes worked solutions of Countdown problems, as data for SFT.

use crate::ops::prelude::*;
use crate::random::Seed;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::traces::{AttemptOrder, SolutionTrace, TraceStyle, build_trace};

/// Adds a `completion` that searches for a solution, with checks and backtracking, and then answers.
///
/// It also adds `operations`, which is `sums` if + and − are enough, and otherwise `products`.
/// Problems with no solution are dropped and counted.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CountdownTraces {
    /// The search order. `sums_first` tries + and − in a fixed order before × and ÷. `varied` tries
    /// near misses with all four, in random order. `greedy` first adds each number if the target is
    /// still higher, and otherwise subtracts it. `nearest` draws attempts that come near the target,
    /// mostly sums first, and checks each division by multiplying; it takes up to five numbers.
    order: AttemptOrder,
    /// The maximum number of failed attempts before the solution.
    dead_ends: usize,
    /// For `varied` and `greedy`: the probability that each further attempt is a near miss.
    #[schemars(range(min = 0, max = 1))]
    miss_rate: f64,
    /// The probability that a row with a failed attempt becomes an example for the strategy `revise`.
    /// Its failed attempts then end in an answer that is marked as wrong, and are appended to
    /// `prompt`, so that only the correction is learned.
    #[schemars(range(min = 0, max = 1))]
    revision_rate: f64,
}

impl Default for CountdownTraces {
    fn default() -> Self {
        Self { order: AttemptOrder::SumsFirst, dead_ends: 4, miss_rate: 0.5, revision_rate: 0.0 }
    }
}

impl Operator for CountdownTraces {
    fn spec() -> OperatorSpec {
        let spec =
            OperatorSpec::new("countdown.traces", [TABLE.input("data")], [TABLE.output("data")]);
        OperatorSpec { version: 2, ..spec }
    }

    fn uses_seed(&self) -> bool {
        self.order != AttemptOrder::SumsFirst || self.revision_rate > 0.0
    }

    fn check(&self, checker: &mut ParamChecker) {
        if self.order == AttemptOrder::SumsFirst {
            checker.warn_unused(&["miss_rate"], "with `order: sums_first`");
        }
        if self.order == AttemptOrder::Nearest {
            checker.warn_unused(&["miss_rate", "revision_rate"], "with `order: nearest`");
        }
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let seed = if self.uses_seed() { job.seed("traces")? } else { Seed::new(0) };
        let rows = data.map(|row| self.add_trace(&row, seed))?;
        let num_solved = job.write("data", rows.filter_map(Result::transpose))?;
        job.record_dropped(data.count()? - num_solved, "with no solution");
        Ok(())
    }
}

impl CountdownTraces {
    /// Returns the row with its trace, or `None` if its problem has no solution.
    fn add_trace(&self, row: &Row, seed: Seed) -> Result<Option<Row>> {
        let Self { order, dead_ends, miss_rate, revision_rate } = *self;
        let style = TraceStyle { order, dead_ends, miss_rate, revision_rate };
        let problem = Problem::from_row(row)?;
        let Some(SolutionTrace { rejected, completion }) = build_trace(&problem, style, seed)?
        else {
            return Ok(None);
        };
        let mut added =
            json!({"completion": completion, "operations": problem.required_operations()});
        if revision_rate > 0.0 {
            added["prompt"] = format!("{}{rejected}", cell::text(row, "prompt")?).into();
        }
        cell::with_columns(row, added).map(Some)
    }
}
