use crate::ops::prelude::*;
use crate::random::Seed;
use crate::tasks::countdown::Problem;
use crate::tasks::countdown::traces::{Order, Style, trace};

/// Adds a `completion`: a search with checks and backtracking, and then the answer.
///
/// A problem with no solution is dropped and counted.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Traces {
    /// `sums_first` tries + and − in a fixed order before × and ÷; `varied` tries near misses with all four, in random order.
    order: Order,
    /// The most failed attempts that are shown before the solution.
    dead_ends: usize,
    /// With `varied`: the chance that each attempt is a miss.
    #[schemars(range(min = 0, max = 1))]
    miss_rate: f64,
}

impl Default for Traces {
    fn default() -> Self {
        Self { order: Order::SumsFirst, dead_ends: 4, miss_rate: 0.5 }
    }
}

impl Operator for Traces {
    fn spec() -> Spec {
        Spec::new("countdown.traces", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn uses_seed(&self) -> bool {
        self.order == Order::Varied
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, seed) =
            (job.table("data")?, if self.uses_seed() { job.seed("traces")? } else { Seed::new(0) });
        let style =
            Style { order: self.order, dead_ends: self.dead_ends, miss_rate: self.miss_rate };
        let solved = data.map(|row| {
            let completion = trace(&Problem::of(&row)?, style, seed)?;
            completion
                .map(|completion| cell::with(&row, json!({"completion": completion})))
                .transpose()
        })?;
        let unsolvable = data.count()? - job.write("data", solved.filter_map(Result::transpose))?;
        job.dropped(unsolvable, "with no solution");
        Ok(())
    }
}
