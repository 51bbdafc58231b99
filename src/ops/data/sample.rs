//! `data.sample` takes a random subset of a table, or its first rows.

use std::collections::{BTreeMap, HashMap};

use rand::seq::SliceRandom;

use crate::ops::prelude::*;
use crate::random::Seed;
use crate::table::Table;

/// Takes a subset of the rows. A larger `count` includes every row that a smaller one took.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataSample {
    /// The number of rows to take. Defaults to all of them.
    count: Option<usize>,
    /// Whether to take random rows in random order, instead of the first rows.
    shuffle: bool,
}

impl Default for DataSample {
    fn default() -> Self {
        Self { count: None, shuffle: true }
    }
}

impl Operator for DataSample {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.sample", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn uses_seed(&self) -> bool {
        self.shuffle
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let count = self.count.unwrap_or(usize::MAX);
        let taken = if self.shuffle {
            job.write("data", shuffled_rows(&data, count, job.seed("sample")?)?)?
        } else {
            job.write("data", data.rows()?.take(count))?
        };
        if self.count.is_some() && taken < count {
            job.note(format!("{count} rows were asked for, and there are only {taken}"));
        }
        Ok(())
    }
}

/// Returns the first `count` rows of a random permutation. Only those rows are held in memory.
fn shuffled_rows(
    data: &Table,
    count: usize,
    seed: Seed,
) -> Result<impl Iterator<Item = Result<Row>>> {
    let mut permutation: Vec<usize> = (0..data.count()?).collect();
    permutation.shuffle(&mut seed.rng());
    let output_positions: HashMap<usize, usize> = permutation.into_iter().zip(0..count).collect();
    let by_position: BTreeMap<usize, Result<Row>> = data
        .rows()?
        .enumerate()
        .filter_map(|(index, row)| Some((*output_positions.get(&index)?, row)))
        .collect();
    Ok(by_position.into_values())
}
