//! `data.few_shot` gives each row some worked examples to put in its prompt.

use std::collections::HashSet;

use rand::seq::{SliceRandom, index};

use crate::ops::prelude::*;
use crate::table::Table;
use crate::table::indexed::IndexedTable;
use crate::table::row_key::{self, RowKey};
use crate::text::{counted, quoted};

/// Adds `examples`, a list of rows for a template to loop over.
///
/// No row gets itself as an example, or the same problem twice.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataFewShot {
    /// The number of examples for each row.
    count: usize,
    /// `shared` gives all rows the same random examples, so that their prompts start alike. `first`
    /// gives them the first examples, in order. `per_row` draws again for each row.
    draw: Draw,
    /// The columns by which two rows are the same problem. Defaults as in `data.exclude`, and
    /// otherwise to all the columns that the two tables share.
    on: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Draw {
    Shared,
    First,
    PerRow,
}

impl Default for DataFewShot {
    fn default() -> Self {
        Self { count: 5, draw: Draw::Shared, on: vec![] }
    }
}

/// A row of the input `examples`.
struct Candidate {
    /// This is `None` if the tables share no column, and so no row can be in both.
    key: Option<RowKey>,
    index: usize,
}

impl Operator for DataFewShot {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), TABLE.input("examples")];
        OperatorSpec::new("data.few_shot", inputs, [TABLE.output("data")])
    }

    fn uses_seed(&self) -> bool {
        self.draw != Draw::First
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let examples = job.table("examples")?;
        let key_columns = self.key_columns(&data, &examples)?;
        let mut pool = distinct_examples(&examples, &key_columns)?;
        if self.draw == Draw::Shared {
            pool.shuffle(&mut job.seed("few_shot")?.rng());
        }
        let row_seed = (self.draw == Draw::PerRow).then(|| job.seed("few_shot")).transpose()?;
        // One spare is drawn, to take the place of the row itself.
        let num_drawn = self.count.saturating_add(1).min(pool.len());

        let example_rows = IndexedTable::open(&examples)?;
        let mut row_index = 0;
        let rows = data.map(|mut row| {
            let drawn = match row_seed.map(|seed| seed.at(row_index)) {
                Some(seed) => index::sample(&mut seed.rng(), pool.len(), num_drawn).into_vec(),
                None => (0..num_drawn).collect(),
            };
            row_index += 1;
            let own_key = key_of(&row, &key_columns)?;
            let chosen = drawn
                .into_iter()
                .map(|position| &pool[position])
                .filter(|candidate| own_key.is_none() || candidate.key != own_key)
                .take(self.count)
                .map(|candidate| example_rows.row(candidate.index))
                .collect::<Result<Vec<_>>>()?;
            ensure!(chosen.len() == self.count, self.shortage(chosen.len(), &key_columns));
            row.insert("examples".to_owned(), chosen.into());
            Ok(row)
        })?;
        job.write("data", rows).map(drop)
    }
}

impl DataFewShot {
    fn key_columns(&self, data: &Table, examples: &Table) -> Result<Vec<String>> {
        row_key::key_columns(&self.on, &[data, examples]).or_else(|_| {
            let example = examples.first()?.unwrap_or_default();
            let row = data.first()?.unwrap_or_default();
            Ok(row.keys().filter(|name| example.contains_key(*name)).cloned().collect())
        })
    }

    fn shortage(&self, available: usize, key_columns: &[String]) -> String {
        let examples = counted(available, "example");
        let problem = format!("`count` is {}, and this row can have only {examples}", self.count);
        if key_columns.is_empty() {
            return format!("{problem}; lower `count`");
        }
        format!(
            "{problem}, since rows with the same {} count as one; lower `count`, or set `on`",
            quoted(key_columns)
        )
    }
}

fn key_of(row: &Row, key_columns: &[String]) -> Result<Option<RowKey>> {
    (!key_columns.is_empty()).then(|| RowKey::from_row(row, key_columns)).transpose()
}

/// Returns the first row with each key.
fn distinct_examples(examples: &Table, key_columns: &[String]) -> Result<Vec<Candidate>> {
    let mut seen = HashSet::new();
    let mut pool = vec![];
    for (index, key) in examples.map(|row| key_of(&row, key_columns))?.enumerate() {
        let key = key?;
        if key.is_none_or(|key| seen.insert(key)) {
            pool.push(Candidate { key, index });
        }
    }
    Ok(pool)
}
