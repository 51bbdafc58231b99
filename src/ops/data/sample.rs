use std::collections::{BTreeMap, HashMap};

use rand::seq::SliceRandom;

use crate::ops::prelude::*;

/// Takes some of the rows. A larger `count` keeps those that a smaller one took.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Sample {
    /// Unset, all of them.
    count: Option<usize>,
    /// Take random rows in random order, and not the first ones.
    shuffle: bool,
}

impl Default for Sample {
    fn default() -> Self {
        Self { count: None, shuffle: true }
    }
}

impl Operator for Sample {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.sample", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn uses_seed(&self) -> bool {
        self.shuffle
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let (data, count) = (job.table("data")?, self.count.unwrap_or(usize::MAX));
        let taken = if self.shuffle {
            let mut order = Vec::from_iter(0..data.count()?);
            order.shuffle(&mut job.seed("sample")?.rng());
            let places: HashMap<usize, usize> = order.into_iter().zip(0..count).collect();
            let chosen = data
                .rows()?
                .enumerate()
                .filter_map(|(index, row)| Some((places.get(&index)?, row)));
            job.write("data", BTreeMap::from_iter(chosen).into_values())?
        } else {
            job.write("data", data.rows()?.take(count))?
        };
        if self.count.is_some() && taken < count {
            job.note(format!("{count} rows were asked for, and there are only {taken}"));
        }
        Ok(())
    }
}
