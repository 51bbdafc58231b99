//! `data.top` keeps the best rows of each group.

use indexmap::IndexSet;

use crate::ops::prelude::*;
use crate::table::indexed::IndexedTable;
use crate::table::row_key::RowKey;

/// Keeps the best rows of each group.
///
/// The groups come in the order in which they first appear, each with its best row first. The
/// earlier row wins a tie. A row whose `order_by` is null is left out, and counted in `dropped`.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataTop {
    /// Rows with the same values in these columns form a group. By default, the whole table is one.
    by: Vec<String>,
    /// The column of numbers that ranks the rows.
    order_by: String,
    /// The number of rows to keep of each group.
    #[schemars(range(min = 1))]
    count: usize,
    /// Whether the best row is the one with the highest or the lowest value.
    goal: TopGoal,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum TopGoal {
    Max,
    Min,
}

impl Default for DataTop {
    fn default() -> Self {
        Self { by: vec![], order_by: "score".to_owned(), count: 1, goal: TopGoal::Max }
    }
}

struct RankedRow {
    group: usize,
    /// The lowest is the best.
    cost: f64,
    index: usize,
}

impl Operator for DataTop {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.top", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let read = |row: Row| {
            Ok((RowKey::from_row(&row, &self.by)?, cell::nullable_number(&row, &self.order_by)?))
        };
        let sign = if self.goal == TopGoal::Max { -1.0 } else { 1.0 };
        let mut groups = IndexSet::new();
        let mut ranked = vec![];
        for (index, key_and_value) in data.map(read)?.enumerate() {
            let (key, Some(value)) = key_and_value? else { continue };
            // Adding 0 turns -0 into 0, which `total_cmp` would tell apart.
            let cost = sign * value + 0.0;
            ranked.push(RankedRow { group: groups.insert_full(key).0, cost, index });
        }
        ranked.sort_by(|a, b| a.group.cmp(&b.group).then(a.cost.total_cmp(&b.cost)));

        let rows = IndexedTable::open(&data)?;
        let by_group = ranked.chunk_by(|a, b| a.group == b.group);
        let best = by_group.flat_map(|group| group.iter().take(self.count));
        job.write("data", best.map(|row| rows.row(row.index)))?;
        job.record_metric("groups", groups.len() as f64);
        job.record_dropped(rows.count() - ranked.len(), &format!("with no `{}`", self.order_by));
        Ok(())
    }
}
