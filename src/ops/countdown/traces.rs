use crate::ops::prelude::*;
use crate::random::Seed;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::traces::{Order, Style, Trace, trace};

/// Adds a `completion`: a search with checks and backtracking, and then the answer.
///
/// It adds `operations` too: `sums` if + and − are enough, and otherwise `products`. A problem with no
/// solution is dropped and counted.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Traces {
    /// `sums_first` tries + and − in a fixed order before × and ÷; `varied` tries near misses with all four, in random order;
    /// `greedy` first adds each number if the target is still above, and otherwise subtracts it.
    order: Order,
    /// The most failed attempts that are shown before the solution.
    dead_ends: usize,
    /// With `varied` or `greedy`: the chance that each further attempt is a near miss.
    #[schemars(range(min = 0, max = 1))]
    miss_rate: f64,
    /// The chance that a row with a failed attempt teaches the strategy `revise`: its failed attempts end in a wrong answer and its mark,
    /// and are added to `prompt`, so that only what follows is learned.
    #[schemars(range(min = 0, max = 1))]
    revision_rate: f64,
}

impl Default for Traces {
    fn default() -> Self {
        Self { order: Order::SumsFirst, dead_ends: 4, miss_rate: 0.5, revision_rate: 0.0 }
    }
}

impl Operator for Traces {
    fn spec() -> OperatorSpec {
        let spec =
            OperatorSpec::new("countdown.traces", [TABLE.input("data")], [TABLE.output("data")]);
        OperatorSpec { version: 2, ..spec }
    }

    fn uses_seed(&self) -> bool {
        self.order != Order::SumsFirst || self.revision_rate > 0.0
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, seed) =
            (job.table("data")?, if self.uses_seed() { job.seed("traces")? } else { Seed::new(0) });
        let Self { order, dead_ends, miss_rate, revision_rate } = *self;
        let style = Style { order, dead_ends, miss_rate, revision_rate };
        let solved = data.map(|row| {
            let problem = Problem::of(&row)?;
            let Some(Trace { rejected, completion }) = trace(&problem, style, seed)? else {
                return Ok(None);
            };
            let mut added = json!({"completion": completion, "operations": problem.operations()});
            if revision_rate > 0.0 {
                added["prompt"] = format!("{}{rejected}", cell::text(&row, "prompt")?).into();
            }
            cell::with(&row, added).map(Some)
        })?;
        let unsolvable = data.count()? - job.write("data", solved.filter_map(Result::transpose))?;
        job.dropped(unsolvable, "with no solution");
        Ok(())
    }
}
