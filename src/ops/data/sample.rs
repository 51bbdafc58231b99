//! `data.sample` takes a random subset of a table, or its first rows.

use rand::seq::SliceRandom;

use crate::ops::prelude::*;
use crate::random::Seed;
use crate::table::Table;
use crate::table::indexed::IndexedTable;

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

/// Returns the first `count` rows of a random permutation. Each is read when its turn comes.
fn shuffled_rows(
    data: &Table,
    count: usize,
    seed: Seed,
) -> Result<impl Iterator<Item = Result<Row>>> {
    let rows = IndexedTable::open(data)?;
    let mut permutation: Vec<usize> = (0..rows.count()).collect();
    permutation.shuffle(&mut seed.rng());
    Ok(permutation.into_iter().take(count).map(move |index| rows.row(index)))
}
