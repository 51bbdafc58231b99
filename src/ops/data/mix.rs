use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;
use rand::seq::SliceRandom;

use crate::ops::prelude::*;
use crate::table::Table;
use crate::text::suggest;

/// Joins tables end to end, or draws from them to a ratio. Rows keep their order, and missing columns are null.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Mix {
    /// The column whose values are the classes to mix. Unset, each input is a class.
    by: Option<String>,
    /// The ratio: a map from values of `by`, or a list with a weight for each input. Unset, classes are equal.
    weights: Option<Weights>,
    /// Unset, as many rows as the ratio allows.
    count: Option<usize>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
enum Weights {
    Classes(BTreeMap<String, f64>),
    Inputs(Vec<f64>),
}

struct Class {
    name: String,
    weight: f64,
    /// Counted through all the inputs.
    rows: Vec<usize>,
}

impl Mix {
    fn classes(&self, tables: &[Table]) -> Result<Vec<Class>> {
        let Some(by) = &self.by else {
            let mut start = 0;
            let class = |(index, table): (usize, &Table)| {
                let rows = start..start + table.count()?;
                start = rows.end;
                let weight = if let Some(Weights::Inputs(weights)) = &self.weights {
                    weights[index]
                } else {
                    1.0
                };
                Ok(Class { name: table.name.clone(), weight, rows: rows.collect() })
            };
            return tables.iter().enumerate().map(class).collect();
        };
        let values = tables
            .iter()
            .map(|table| table.collect(|row| Ok(cell::display(cell::any(&row, by)?).into_owned())));
        let mut found: BTreeMap<String, Vec<usize>> = BTreeMap::new();
        for (index, value) in values.collect::<Result<Vec<_>>>()?.into_iter().flatten().enumerate()
        {
            found.entry(value).or_default().push(index);
        }
        let Some(Weights::Classes(weights)) = &self.weights else {
            return Ok(found
                .into_iter()
                .map(|(name, rows)| Class { name, weight: 1.0, rows })
                .collect());
        };
        let class = |(name, &weight): (&String, &f64)| {
            let rows = found.get(name).with_context(|| {
                format!("no row has `{name}` in `{by}`; {}", suggest(name, found.keys()))
            })?;
            Ok(Class { name: name.clone(), weight, rows: rows.clone() })
        };
        weights.iter().filter(|(_, weight)| **weight > 0.0).map(class).collect()
    }

    fn draw(&self, job: &Job, tables: &[Table]) -> Result<BTreeSet<usize>> {
        let mut classes = self.classes(tables)?;
        classes.retain(|class| class.weight > 0.0);
        let total: f64 = classes.iter().map(|class| class.weight).sum();
        let most = classes
            .iter()
            .map(|class| (class.rows.len() as f64 * total / class.weight + 1e-9) as usize)
            .min()
            .unwrap_or(0);
        let count = self.count.unwrap_or(most);
        let (mut chosen, mut weight_so_far) = (BTreeSet::new(), 0.0);
        for (index, Class { name, weight, mut rows }) in classes.into_iter().enumerate() {
            weight_so_far += weight;
            let wanted = (count as f64 * weight_so_far / total).round() as usize - chosen.len();
            let has = rows.len();
            ensure!(
                wanted.max(1) <= has,
                "`{name}` has {has} rows, and the mix needs {}; lower its weight, or `count` to {most}",
                wanted.max(1)
            );
            rows.shuffle(&mut job.seed("mix")?.at(index).rng());
            chosen.extend(&rows[..wanted]);
        }
        Ok(chosen)
    }
}

impl Operator for Mix {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.mix", [TABLE.list("data")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        let weights = match (&self.weights, &self.by) {
            (None, _) => return,
            (Some(Weights::Classes(weights)), Some(_)) => weights.values().copied().collect(),
            (Some(Weights::Inputs(weights)), None)
                if weights.len() == checker.connected("data") =>
            {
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
        self.by.is_some() || self.weights.is_some() || self.count.is_some()
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let tables = job.tables("data");
        let columns: IndexSet<String> = tables
            .iter()
            .map(Table::columns)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .collect();
        let chosen = self.uses_seed().then(|| self.draw(job, &tables)).transpose()?;
        let rows = tables
            .iter()
            .map(Table::rows)
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .enumerate();
        let rows =
            rows.filter(|(index, _)| chosen.as_ref().is_none_or(|chosen| chosen.contains(index)));
        let filled = |mut row: Row| {
            columns
                .iter()
                .map(|name| (name.clone(), row.swap_remove(name).unwrap_or_default()))
                .collect()
        };
        job.write("data", rows.map(|(_, row)| row.map(filled))).map(drop)
    }
}
