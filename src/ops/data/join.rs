//! `data.join` puts the columns of two tables side by side.

use indexmap::IndexMap;

use crate::ops::prelude::*;
use crate::table::Table;
use crate::table::indexed::IndexedTable;
use crate::table::row_key::{self, RowKey};
use crate::text::{counted, quoted, quoted_few};

/// Adds to each row the columns of the matching row of `other`.
///
/// The rows keep their order. A row with several matches appears once for each, and is counted in
/// `repeated`. `unmatched` counts the rows with no match, and `unused` the rows of `other` that
/// match nothing.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataJoin {
    /// The columns that must be equal. Defaults as in `data.exclude`.
    on: Vec<String>,
    /// `inner` drops a row that has no match. `left` keeps it, with nulls in the added columns.
    how: JoinKind,
    /// What is appended to the name of a column of `other` that `data` also has.
    #[schemars(length(min = 1))]
    suffix: String,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum JoinKind {
    Inner,
    Left,
}

impl Default for DataJoin {
    fn default() -> Self {
        Self { on: vec![], how: JoinKind::Inner, suffix: "_other".to_owned() }
    }
}

/// A row of `other`. Sorting these puts the rows of each key together, in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct KeyedRow {
    key: RowKey,
    index: usize,
}

#[derive(Default)]
struct JoinCounts {
    unmatched: usize,
    repeated: usize,
    unused: usize,
}

impl Operator for DataJoin {
    fn spec() -> OperatorSpec {
        let inputs = [TABLE.input("data"), TABLE.input("other")];
        OperatorSpec::new("data.join", inputs, [TABLE.output("data")])
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let data = job.table("data")?;
        let other = job.table("other")?;
        let key_columns = row_key::key_columns(&self.on, &[&data, &other])?;
        let new_names = self.new_names(&data, &other, &key_columns)?;
        let by_key = sorted_by_key(&other, &key_columns)?;
        let other_rows = IndexedTable::open(&other)?;

        let mut writer = job.table_writer("data")?;
        let mut counts = JoinCounts::default();
        let mut is_used = vec![false; by_key.len()];
        for key_and_row in data.map(|row| Ok((RowKey::from_row(&row, &key_columns)?, row)))? {
            let (key, row) = key_and_row?;
            let matches = rows_with_key(&by_key, key);
            counts.unmatched += usize::from(matches.is_empty());
            counts.repeated += usize::from(matches.len() > 1);
            if matches.is_empty() && self.how == JoinKind::Left {
                writer.write(&joined(&row, Row::new(), &new_names))?;
            }
            for found in matches {
                is_used[found.index] = true;
                writer.write(&joined(&row, other_rows.row(found.index)?, &new_names))?;
            }
        }
        counts.unused = is_used.iter().filter(|is_used| !**is_used).count();

        job.record_metric("rows", writer.finish()? as f64);
        self.report(job, &counts, &key_columns);
        let renamed = new_names.iter().filter(|(old, new)| old != new);
        let renamed: Vec<&String> = renamed.map(|(_, new)| new).collect();
        if !renamed.is_empty() {
            job.note(format!("columns that both tables have are added as {}", quoted_few(renamed)));
        }
        Ok(())
    }
}

impl DataJoin {
    /// Maps each column of `other` that is not part of the key to its name in the output.
    fn new_names(
        &self,
        data: &Table,
        other: &Table,
        key_columns: &[String],
    ) -> Result<IndexMap<String, String>> {
        let own_columns = data.columns()?;
        let other_columns = other.columns()?;
        let mut new_names = IndexMap::new();
        for name in other_columns.iter().filter(|name| !key_columns.contains(name)) {
            let mut new_name = name.clone();
            if own_columns.contains(name) {
                new_name += &self.suffix;
                ensure!(
                    !own_columns.contains(&new_name) && !other_columns.contains(&new_name),
                    "both tables have `{name}`, and `{new_name}` is taken too; set another `suffix`"
                );
            }
            new_names.insert(name.clone(), new_name);
        }
        Ok(new_names)
    }

    fn report(&self, job: &mut Job, counts: &JoinCounts, key_columns: &[String]) {
        let JoinCounts { unmatched, repeated, unused } = *counts;
        job.record_metric("unmatched", unmatched as f64);
        job.record_metric("repeated", repeated as f64);
        job.record_metric("unused", unused as f64);
        let key = quoted(key_columns);
        if unmatched > 0 {
            let fate = match self.how {
                JoinKind::Inner => "left out; `how: left` keeps such rows",
                JoinKind::Left => "kept, with nulls",
            };
            job.note(format!("{} with no match on {key} {fate}", counted(unmatched, "row")));
        }
        if repeated > 0 {
            job.note(format!(
                "{} with several matches on {key} repeated, once for each; \
                 `data.dedup` on `other` keeps only the first",
                counted(repeated, "row")
            ));
        }
    }
}

fn sorted_by_key(table: &Table, key_columns: &[String]) -> Result<Vec<KeyedRow>> {
    let keys = table.map(|row| RowKey::from_row(&row, key_columns))?.enumerate();
    let mut rows =
        keys.map(|(index, key)| Ok(KeyedRow { key: key?, index })).collect::<Result<Vec<_>>>()?;
    rows.sort_unstable();
    Ok(rows)
}

fn rows_with_key(sorted: &[KeyedRow], key: RowKey) -> &[KeyedRow] {
    let start = sorted.partition_point(|row| row.key < key);
    &sorted[start..sorted.partition_point(|row| row.key <= key)]
}

/// A column that `other` lacks is null.
fn joined(row: &Row, mut other: Row, new_names: &IndexMap<String, String>) -> Row {
    let added =
        new_names.iter().map(|(old, new)| (new.clone(), other.remove(old).unwrap_or_default()));
    row.clone().into_iter().chain(added).collect()
}
