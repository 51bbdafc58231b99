//! `data.mix` concatenates tables, or samples from them in a ratio.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use rand::seq::SliceRandom;

use crate::ops::prelude::*;
use crate::table::Table;
use crate::text::{counted, quoted_few, suggest};

/// Concatenates tables, or samples from them in a given ratio.
///
/// Rows keep their order, and missing columns are filled with null.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataMix {
    /// The column whose values are the classes to mix. By default, each input is one class.
    by: Option<String>,
    /// The ratio: a map from values of `by` to weights, or a list with one weight per input.
    /// Defaults to equal weights.
    weights: Option<MixWeights>,
    /// The number of rows to take. Defaults to as many as the ratio allows.
    count: Option<usize>,
}

/// The ratio of a mix. It must be a map if `by` is set, and otherwise a list.
#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum MixWeights {
    ByValue(BTreeMap<String, f64>),
    ByInput(Vec<f64>),
}

/// The rows that share one weight in a mix: those of one input, or those with one value of `by`.
struct MixClass {
    name: String,
    weight: f64,
    /// These are indices into the concatenation of all the inputs.
    rows: Vec<usize>,
}

impl Operator for DataMix {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.mix", [TABLE.list("data")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        let num_inputs = checker.input_count("data");
        let weights = match (&self.weights, &self.by) {
            (None, _) => return,
            (Some(MixWeights::ByValue(weights)), Some(_)) => weights.values().copied().collect(),
            (Some(MixWeights::ByInput(weights)), None) if weights.len() == num_inputs => {
                weights.clone()
            }
            (_, Some(_)) => {
                return checker.fail(
                    "weights",
                    "with `by`, `weights` must be a map",
                    "write {VALUE: WEIGHT, …}",
                );
            }
            (_, None) => {
                return checker.fail(
                    "weights",
                    "`weights` must list one weight for each input",
                    "or name a column in `by`, and give a map of its values",
                );
            }
        };
        if weights.iter().any(|&weight| weight < 0.0) || weights.iter().all(|&weight| weight == 0.0)
        {
            checker.fail(
                "weights",
                "no weight may be negative, and one must be more than 0",
                "a ratio looks like 4, 1, 1",
            );
        }
    }

    fn uses_seed(&self) -> bool {
        self.is_sampling()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let tables = job.tables("data");
        let mut columns: IndexSet<String> = IndexSet::new();
        for table in &tables {
            columns.extend(table.columns()?);
        }
        let sampled = if self.is_sampling() { Some(self.sample_rows(job, &tables)?) } else { None };

        let readers = tables.iter().map(Table::rows).collect::<Result<Vec<_>>>()?;
        let rows = (readers.into_iter().flatten().enumerate())
            .filter(|(index, _)| sampled.as_ref().is_none_or(|sampled| sampled.contains(index)))
            .map(|(_, row)| Ok(align_columns(row?, &columns)));
        job.write("data", rows)?;
        Ok(())
    }
}

impl DataMix {
    /// Returns false if no parameter is set, in which case the inputs are only concatenated.
    fn is_sampling(&self) -> bool {
        self.by.is_some() || self.weights.is_some() || self.count.is_some()
    }

    /// Samples from each class in proportion to its weight, and returns the indices of those rows.
    fn sample_rows(&self, job: &Job, tables: &[Table]) -> Result<BTreeSet<usize>> {
        let mut classes = match &self.by {
            Some(column) => self.classes_by_value(job, tables, column)?,
            None => self.classes_by_input(tables)?,
        };
        classes.retain(|class| class.weight > 0.0);
        let total_weight: f64 = classes.iter().map(|class| class.weight).sum();
        // The scarcest class limits the mix. The epsilon keeps a rounding error from costing a row.
        let max_count = classes
            .iter()
            .map(|class| (class.rows.len() as f64 * total_weight / class.weight + 1e-9) as usize)
            .min()
            .unwrap_or(0);
        let count = self.count.unwrap_or(max_count);

        let mut sampled = BTreeSet::new();
        let mut cumulative_weight = 0.0;
        for (index, MixClass { name, weight, mut rows }) in classes.into_iter().enumerate() {
            // Rounding the running total, and not each class, makes the classes add up to `count`.
            cumulative_weight += weight;
            let cumulative_count =
                (count as f64 * cumulative_weight / total_weight).round() as usize;
            let quota = cumulative_count - sampled.len();
            let needed = quota.max(1);
            ensure!(
                needed <= rows.len(),
                "`{name}` has {} rows, and the mix needs {needed}; \
                 lower its weight, or `count` to {max_count}",
                rows.len()
            );
            rows.shuffle(&mut job.seed("mix")?.at(index).rng());
            sampled.extend(&rows[..quota]);
        }
        Ok(sampled)
    }

    fn classes_by_input(&self, tables: &[Table]) -> Result<Vec<MixClass>> {
        let mut classes = vec![];
        let mut start = 0;
        for (index, table) in tables.iter().enumerate() {
            let end = start + table.count()?;
            let weight = match &self.weights {
                Some(MixWeights::ByInput(weights)) => weights[index],
                _ => 1.0,
            };
            classes.push(MixClass {
                name: table.name.clone(),
                weight,
                rows: (start..end).collect(),
            });
            start = end;
        }
        Ok(classes)
    }

    fn classes_by_value(&self, job: &Job, tables: &[Table], column: &str) -> Result<Vec<MixClass>> {
        let mut rows_by_value: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        let mut index = 0;
        for table in tables {
            for value in
                table.map(|row| Ok(cell::display(cell::required(&row, column)?).into_owned()))?
            {
                rows_by_value.entry(value?).or_default().push(index);
                index += 1;
            }
        }

        let Some(MixWeights::ByValue(weights)) = &self.weights else {
            let equal_class = |(name, rows)| MixClass { name, weight: 1.0, rows };
            return Ok(rows_by_value.into_iter().map(equal_class).collect());
        };
        let unlisted = || rows_by_value.iter().filter(|(name, _)| !weights.contains_key(*name));
        if let num_rows @ 1.. = unlisted().map(|(_, rows)| rows.len()).sum() {
            let names = quoted_few(unlisted().map(|(name, _)| name));
            job.note(format!(
                "{} left out, as `weights` does not list {names}",
                counted(num_rows, "row")
            ));
        }
        let mut classes = vec![];
        for (name, &weight) in weights.iter().filter(|(_, weight)| **weight > 0.0) {
            let rows = rows_by_value.get(name).with_context(|| {
                let hint = suggest(name, rows_by_value.keys());
                format!("no row has `{name}` in `{column}`; {hint}")
            })?;
            classes.push(MixClass { name: name.clone(), weight, rows: rows.clone() });
        }
        Ok(classes)
    }
}

/// Returns `row` with exactly `columns`, in that order, and with null for any that it lacks.
fn align_columns(mut row: Row, columns: &IndexSet<String>) -> Row {
    columns.iter().map(|name| (name.clone(), row.swap_remove(name).unwrap_or_default())).collect()
}
