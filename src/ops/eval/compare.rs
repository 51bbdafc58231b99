use indexmap::IndexMap;

use crate::engine::{InputEdge, OutputPort};
use crate::ops::eval::arm_groups::{self, Heading};
use crate::ops::prelude::*;
use crate::pipeline::reference::spells;
use crate::statistics::{Estimate, across_runs, estimate, mean, student_interval, variance};
use crate::table::Table;
use crate::table::identity::{self, RowKey};
use crate::text::{counted, suggest};

/// Puts means side by side, with 95% intervals and each group's paired difference from a baseline.
///
/// A group is one input, one arm and one value of `by`, named like `eval_sft/single` or `lr=0.001/single`. Rows
/// about one problem are averaged first. `run` prints the table.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Compare {
    /// What to average. Unset, it is `correct` if every input has that, and otherwise `score`.
    column: Option<String>,
    /// The columns that pair rows. Unset, they are chosen as in `data.exclude`.
    on: Vec<String>,
    /// The columns that divide an input into groups. Unset, it is `strategy` where an input has that.
    by: Option<Vec<String>>,
    /// A group's name, or one part of it, or `best` for the highest mean. Unset, it is the first group.
    baseline: Option<String>,
    /// Axes to average over, such as `seed`. `spread` is the standard deviation between their arms, and the intervals allow for it.
    over: Vec<String>,
}

#[derive(Default)]
struct Group {
    heading: Row,
    problems: IndexMap<RowKey, Vec<f64>>,
    /// The same scores, by their values on the axes of `over`.
    runs: IndexMap<String, Vec<f64>>,
    unscored: usize,
    tokens: Vec<f64>,
    uses_verifier: Option<Value>,
}

fn average(values: &[f64]) -> f64 {
    mean(values.iter().copied())
}

fn averages<K>(scores: &IndexMap<K, Vec<f64>>) -> Vec<f64> {
    scores.values().map(|values| average(values)).collect()
}

impl Group {
    fn estimate(&self) -> Estimate {
        let (problems, runs) = (averages(&self.problems), averages(&self.runs));
        match runs.len() {
            ..2 => estimate(&problems),
            _ => {
                let (plain, wider) = (estimate(&problems), across_runs(&problems, &[&runs]));
                let (low, high) = (plain.low.min(wider.low), plain.high.max(wider.high));
                Estimate { low, high, ..plain }.within_range_of(&problems)
            }
        }
    }

    /// For each problem that the two share: the difference, and the baseline's score.
    fn paired(&self, baseline: &Self) -> (Vec<f64>, Vec<f64>) {
        let pairs = self.problems.iter().filter_map(|(problem, own)| {
            let base = average(baseline.problems.get(problem)?);
            Some((average(own) - base, base))
        });
        pairs.unzip()
    }

    /// Runs pair by their values where both have the same ones. Otherwise the luck of each side counts.
    fn difference(&self, baseline: &Self, differences: &[f64]) -> Estimate {
        let paired = self
            .runs
            .iter()
            .map(|(run, own)| Some(average(own) - average(baseline.runs.get(run)?)));
        match paired.collect::<Option<Vec<f64>>>().filter(|runs| runs.len() == baseline.runs.len())
        {
            Some(runs) => across_runs(differences, &[&runs]),
            None => across_runs(differences, &[&averages(&self.runs), &averages(&baseline.runs)]),
        }
    }
}

impl Compare {
    fn groups(
        &self,
        tables: &[Table],
        wires: &[&InputEdge],
        column: &str,
    ) -> Result<IndexMap<String, Group>> {
        let on = identity::columns(&self.on, &Vec::from_iter(tables))?;
        let mut groups: IndexMap<String, Group> = IndexMap::new();
        for (table, wire) in tables.iter().zip(wires) {
            let first = table
                .first()?
                .with_context(|| format!("`{}` has no rows to compare", table.name))?;
            let mut by = self.by.clone().unwrap_or_else(|| {
                first.keys().filter(|name| *name == "strategy").cloned().collect()
            });
            by.retain(|name| wire.gathered.get(name).is_none());
            let arm = Heading::of(wire, wires, "results", &self.over);
            let run =
                wire.gathered.only(|axis| self.over.iter().any(|name| name == axis)).to_string();
            table.collect(|row| {
                let (mut heading, mut parts) = (arm.columns.clone(), arm.parts.clone());
                for name in &by {
                    heading.insert(name.clone(), cell::any(&row, name)?.clone());
                    parts.push(cell::display(&row[name]).into_owned());
                }
                let group = groups.entry(parts.join("/")).or_insert_with(|| Group {
                    heading,
                    uses_verifier: row.get("uses_verifier").cloned(),
                    ..Group::default()
                });
                match cell::nullable_number(&row, column)? {
                    Some(value) => {
                        group.problems.entry(RowKey::of(&row, &on)?).or_default().push(value);
                        group.runs.entry(run.clone()).or_default().push(value);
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
        let is_wanted = |part: &str| match (wanted.split_once('='), part.split_once('=')) {
            (Some((axis, typed)), Some((own, label))) => axis == own && spells(typed, label),
            _ => part == wanted,
        };
        let cost = |index: &usize| {
            Some(-groups[*index].estimate().mean)
                .filter(|cost| cost.is_finite())
                .unwrap_or(f64::MAX)
        };
        let best = || {
            (0..groups.len())
                .min_by(|a, b| cost(a).total_cmp(&cost(b)))
                .filter(|_| wanted == "best")
        };
        let found = groups
            .get_index_of(wanted)
            .or_else(|| groups.keys().position(|name| name.split('/').any(is_wanted)))
            .or_else(best);
        found.with_context(|| {
            format!(
                "`baseline` is `{wanted}`, which is no group's name; {}",
                suggest(wanted, groups.keys())
            )
        })
    }

    /// `baseline` is `None` for the baseline's own row.
    fn row(
        &self,
        job: &mut Job,
        name: &str,
        group: &Group,
        baseline: Option<&Group>,
    ) -> Result<Row> {
        if group.unscored > 0 {
            job.note(format!(
                "`{name}` has {} with no score, left out",
                counted(group.unscored, "row")
            ));
        }
        let (differences, bases) =
            baseline.map(|baseline| group.paired(baseline)).unwrap_or_default();
        // `by` may divide the problems themselves, and then there is nothing to pair.
        let is_apart = self.by.is_some() && differences.is_empty();
        if !is_apart
            && baseline.is_some_and(|other| {
                differences.len() < group.problems.len().max(other.problems.len())
            })
        {
            job.note(format!(
                "`{name}` shares {} of its {} problems with the baseline, and its difference is on those",
                differences.len(),
                group.problems.len()
            ));
        }
        let difference = baseline
            .map_or(student_interval(&[]), |baseline| group.difference(baseline, &differences));
        let mut row = cell::with(&group.heading, json!({"n": group.problems.len()}))?;
        let mut figures = Vec::from(group.estimate().named("mean"));
        if !self.over.is_empty() {
            row.insert("runs".to_owned(), group.runs.len().into());
            figures.push(("spread".to_owned(), variance(&averages(&group.runs)).sqrt()));
        }
        figures.extend(difference.named("difference"));
        figures.push(("relative".to_owned(), difference.mean / average(&bases).abs()));
        figures.extend(
            (!group.tokens.is_empty()).then(|| ("tokens".to_owned(), average(&group.tokens))),
        );
        for (figure, value) in figures {
            job.metric(format!("{name}/{figure}").trim_start_matches('/'), value);
            row.insert(figure, value.into());
        }
        row.extend(group.uses_verifier.clone().map(|uses| ("uses_verifier".to_owned(), uses)));
        Ok(row)
    }
}

impl Operator for Compare {
    fn spec() -> OperatorSpec {
        let outputs = [OutputPort { is_summary: true, ..TABLE.output("data") }];
        OperatorSpec {
            gathers: true,
            ..OperatorSpec::new("eval.compare", [TABLE.list("results")], outputs)
        }
    }

    fn check(&self, checker: &mut ParamChecker) {
        let own = ["results", "n", "runs", "mean", "spread", "difference", "relative", "tokens"];
        arm_groups::check(checker, &self.over, &own);
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let tables = job.tables("results");
        let wires = Vec::from_iter(job.input_edges("results").into_iter().map(|(wire, _)| wire));
        let firsts = tables.iter().map(Table::first).collect::<Result<Vec<_>>>()?;
        let usual = if firsts.iter().flatten().all(|row| row.contains_key("correct")) {
            "correct"
        } else {
            "score"
        };
        let groups = self.groups(&tables, &wires, self.column.as_deref().unwrap_or(usual))?;
        let baseline = self.baseline(&groups)?;
        let rows = groups.iter().enumerate().map(|(index, (name, group))| {
            self.row(job, name, group, (index != baseline).then(|| &groups[baseline]))
        });
        let rows = Vec::from_iter(rows);
        job.write("data", rows).map(drop)
    }
}
