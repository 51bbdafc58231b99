use indexmap::IndexMap;

use crate::engine::Output;
use crate::ops::prelude::*;
use crate::table::Table;
use crate::table::identity::{self, Identity};
use crate::tasks::statistics::{estimate, mean, student};
use crate::text::{counted, suggest};

/// Puts means side by side, with 95% intervals and each group's paired difference from a baseline.
///
/// A group is one input and one value of `by`, named like `eval_sft/single`. Rows about one problem are
/// averaged first. `run` prints the table.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Compare {
    /// What to average. Unset, it is `correct` if every input has that, and otherwise `score`.
    column: Option<String>,
    /// The columns that pair rows. Unset, they are chosen as in `data.exclude`.
    on: Vec<String>,
    /// The columns that divide an input into groups. Unset, it is `strategy` where an input has that.
    by: Option<Vec<String>>,
    /// A group's name, or one part of it. Unset, it is the first group.
    baseline: Option<String>,
}

#[derive(Default)]
struct Group {
    /// The columns that name it.
    heading: Row,
    problems: IndexMap<Identity, Vec<f64>>,
    unscored: usize,
    tokens: Vec<f64>,
    uses_verifier: Option<Value>,
}

impl Compare {
    fn groups(&self, tables: &[Table], column: &str) -> Result<IndexMap<String, Group>> {
        let on = identity::columns(&self.on, &Vec::from_iter(tables))?;
        let mut groups: IndexMap<String, Group> = IndexMap::new();
        for table in tables {
            let first = table
                .first()?
                .with_context(|| format!("`{}` has no rows to compare", table.name))?;
            let by = self.by.clone().unwrap_or_else(|| {
                first.keys().filter(|name| *name == "strategy").cloned().collect()
            });
            table.collect(|row| {
                let mut heading = Row::from_iter(
                    (tables.len() > 1).then(|| ("results".to_owned(), table.name.as_str().into())),
                );
                for name in &by {
                    heading.insert(name.clone(), cell::any(&row, name)?.clone());
                }
                let name = cell::label(&heading, &Vec::from_iter(heading.keys().cloned()))?;
                let group = groups.entry(name).or_insert_with(|| Group {
                    heading,
                    uses_verifier: row.get("uses_verifier").cloned(),
                    ..Group::default()
                });
                match cell::nullable_number(&row, column)? {
                    Some(value) => {
                        group.problems.entry(Identity::of(&row, &on)?).or_default().push(value)
                    }
                    None => group.unscored += 1,
                }
                group.tokens.extend(cell::number(&row, "tokens").ok());
                Ok(())
            })?;
        }
        Ok(groups)
    }

    fn baseline(&self, groups: &IndexMap<String, Group>) -> Result<usize> {
        let Some(wanted) = &self.baseline else { return Ok(0) };
        let found = groups
            .get_index_of(wanted)
            .or_else(|| groups.keys().position(|name| name.split('/').any(|part| part == wanted)));
        found.with_context(|| {
            format!(
                "`baseline` is `{wanted}`, which is no group's name; {}",
                suggest(wanted, groups.keys())
            )
        })
    }
}

fn average(values: &[f64]) -> f64 {
    mean(values.iter().copied())
}

impl Operator for Compare {
    fn spec() -> Spec {
        Spec::new(
            "eval.compare",
            [TABLE.list("results")],
            [Output { is_summary: true, ..TABLE.output("data") }],
        )
    }

    fn uses_names(&self) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let tables = job.tables("results");
        let firsts = tables.iter().map(Table::first).collect::<Result<Vec<_>>>()?;
        let usual = if firsts.iter().flatten().all(|row| row.contains_key("correct")) {
            "correct"
        } else {
            "score"
        };
        let groups = self.groups(&tables, self.column.as_deref().unwrap_or(usual))?;
        let baseline = self.baseline(&groups)?;

        let mut rows = vec![];
        for (index, (name, group)) in groups.iter().enumerate() {
            if group.unscored > 0 {
                job.note(format!(
                    "`{name}` has {} with no score, left out",
                    counted(group.unscored, "row")
                ));
            }
            let others = &groups[baseline].problems;
            let pairs = group
                .problems
                .iter()
                .filter_map(|(problem, own)| Some((average(own), average(others.get(problem)?))));
            let (differences, bases): (Vec<f64>, Vec<f64>) =
                pairs.filter(|_| index != baseline).map(|(own, base)| (own - base, base)).unzip();
            if index != baseline && differences.len() < group.problems.len().max(others.len()) {
                job.note(format!(
                    "`{name}` shares {} of its {} problems with the baseline, \
                     and its difference is on those",
                    differences.len(),
                    group.problems.len()
                ));
            }
            let difference = student(&differences);
            let mut figures = Vec::from(
                estimate(&Vec::from_iter(group.problems.values().map(|values| average(values))))
                    .named("mean"),
            );
            figures.extend(difference.named("difference"));
            figures.push(("relative".to_owned(), difference.mean / average(&bases).abs()));
            figures.extend(
                (!group.tokens.is_empty()).then(|| ("tokens".to_owned(), average(&group.tokens))),
            );

            let mut row = cell::with(&group.heading, json!({"n": group.problems.len()}))?;
            for (figure, value) in figures {
                job.metric(format!("{name}/{figure}").trim_start_matches('/'), value);
                row.insert(figure, value.into());
            }
            row.extend(group.uses_verifier.clone().map(|uses| ("uses_verifier".to_owned(), uses)));
            rows.push(Ok(row));
        }
        job.write("data", rows).map(drop)
    }
}
