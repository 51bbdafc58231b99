//! `tunegraph diff` compares the parameters and metrics of two past runs.

use std::io::Write;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::{Value, json};

use crate::cli::args::CacheArgs;
use crate::cli::command_error::CommandError;
use crate::cli::history;
use crate::cli::terminal::{self, short_hash};
use crate::report::format;
use crate::store::Store;
use crate::store::runs::{RunRecord, RunStageEntry};
use crate::table::{Row, cell, to_row};
use crate::text::counted;

/// Metrics with this suffix measure the machine and differ on every rerun, so they are not compared.
const THROUGHPUT_SUFFIX: &str = "tokens_per_second";
/// At most this many of the stages that only one run has are named.
const MAX_STAGES_NAMED: usize = 12;

/// Compare the parameters and metrics of two past runs
///
/// Without arguments, it compares the newest run with the previous run of the same pipeline.
/// `tunegraph runs` lists the runs with their numbers.
#[derive(clap::Args)]
pub struct DiffArgs {
    /// The number of the earlier run [default: the same pipeline's last run before B]
    a: Option<usize>,
    /// The number of the later run [default: the newest run]
    b: Option<usize>,
    /// Print the differences as one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn cmd_diff(args: &DiffArgs) -> Result<(), CommandError> {
    let store = args.cache.existing_store(None)?;
    let [a, b] = select_runs(args, &store)?;
    let pair = RunPair::new(&a, &b);
    let diff = pair.diff();
    let text = if args.json {
        let numbers = to_row(json!({"a": a.number, "b": b.number}))?;
        format!("{:#}", Value::from(cell::with_columns(&numbers, json!(diff))?))
    } else {
        pair.describe(&diff)?
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(())
}

/// Returns runs A and B, with the defaults for those that were not given.
fn select_runs(args: &DiffArgs, store: &Store) -> Result<[RunRecord; 2], CommandError> {
    let too_few_runs = || {
        CommandError::Usage(
            "there is no earlier run of this pipeline to compare with; name two runs".to_owned(),
        )
    };
    let b = match args.b {
        Some(number) => history::find_run(store, number)?,
        None => store.runs().next().ok_or_else(too_few_runs)?,
    };
    let precedes_b =
        |run: &RunRecord| run.number < b.number && run.start.pipeline == b.start.pipeline;
    let a = match args.a {
        Some(number) => history::find_run(store, number)?,
        None => store.runs().find(precedes_b).ok_or_else(too_few_runs)?,
    };
    if a.number == b.number {
        return Err(CommandError::Usage(format!("both are run {}; name two runs", a.number)));
    }
    Ok([a, b])
}

/// Everything that differs between runs A and B. Its fields are those of `diff --json`.
#[derive(Serialize)]
struct RunDiff<'a> {
    only_in_a: Vec<&'a str>,
    only_in_b: Vec<&'a str>,
    parameters: Vec<ChangedValue<'a>>,
    metrics: Vec<ChangedValue<'a>>,
}

/// A parameter or metric of one stage, with its value in each run. It is null where a run lacks it.
#[derive(Serialize)]
struct ChangedValue<'a> {
    stage: &'a str,
    name: String,
    a: Value,
    b: Value,
    /// The stage's entry in each run.
    #[serde(skip)]
    entries: [&'a RunStageEntry; 2],
}

/// The earlier run A and the later run B, with the stages of each by name.
struct RunPair<'a> {
    a: &'a RunRecord,
    b: &'a RunRecord,
    stages_a: IndexMap<&'a str, &'a RunStageEntry>,
    stages_b: IndexMap<&'a str, &'a RunStageEntry>,
}

impl<'a> RunPair<'a> {
    fn new(a: &'a RunRecord, b: &'a RunRecord) -> Self {
        let by_name =
            |run: &'a RunRecord| run.stages.iter().map(|stage| (&*stage.name, stage)).collect();
        Self { a, b, stages_a: by_name(a), stages_b: by_name(b) }
    }

    fn diff(&self) -> RunDiff<'a> {
        let Self { stages_a, stages_b, .. } = self;
        let mut diff = RunDiff {
            only_in_a: stages_a
                .keys()
                .copied()
                .filter(|name| !stages_b.contains_key(name))
                .collect(),
            only_in_b: stages_b
                .keys()
                .copied()
                .filter(|name| !stages_a.contains_key(name))
                .collect(),
            parameters: vec![],
            metrics: vec![],
        };
        for entries @ [old, new] in self.counterparts(&diff.only_in_a) {
            // A stage that failed has no metrics, and its sources are not known.
            let have_results = !old.outputs.is_empty() && !new.outputs.is_empty();
            let old_config = stage_config(old, have_results);
            let new_config = stage_config(new, have_results);
            diff.parameters.extend(changed_values(entries, &old_config, &new_config));
            if have_results {
                let mut changes = changed_values(entries, &raw_metrics(old), &raw_metrics(new));
                changes.retain(|change| !change.name.ends_with(THROUGHPUT_SUFFIX));
                diff.metrics.extend(changes);
            }
        }
        diff
    }

    /// Pairs each stage of B with the same stage of A, or else with those of `only_in_a` that it has
    /// become by gaining or losing the axes of a matrix.
    fn counterparts(&self, only_in_a: &[&str]) -> Vec<[&'a RunStageEntry; 2]> {
        let mut pairs = vec![];
        for (&name, &new) in &self.stages_b {
            if let Some(&old) = self.stages_a.get(name) {
                pairs.push([old, new]);
            } else {
                let related =
                    only_in_a.iter().filter(|old| is_arm_of(old, name) || is_arm_of(name, old));
                pairs.extend(related.map(|old| [self.stages_a[*old], new]));
            }
        }
        pairs
    }

    /// Returns the tables and lines that describe `diff` in a terminal.
    fn describe(&self, diff: &RunDiff) -> Result<String> {
        let table_or = |rows: Vec<Row>, if_empty: &str| {
            if rows.is_empty() { if_empty.to_owned() } else { terminal::table(&rows) }
        };
        let mut parts = vec![
            terminal::table(&self.overview_rows()?),
            table_or(self.parameter_rows(diff)?, "no parameter, input or source differs"),
            table_or(self.metric_rows(diff)?, "no metric differs"),
        ];
        parts.extend(only_in_line(self.a, &diff.only_in_a));
        parts.extend(only_in_line(self.b, &diff.only_in_b));
        Ok(parts.join("\n\n"))
    }

    /// Returns a row for the runs' commands, and one for each other fact in which they differ.
    fn overview_rows(&self) -> Result<Vec<Row>> {
        let facts = history::overview(self.a).into_iter().zip(history::overview(self.b));
        let mut rows = vec![];
        for ((name, old), (_, new)) in facts {
            if old != new || name == "command" {
                rows.push(self.row(json!({"": name}), old.into(), new.into())?);
            }
        }
        Ok(rows)
    }

    fn parameter_rows(&self, diff: &RunDiff) -> Result<Vec<Row>> {
        let as_text = |value: &Value| -> Value {
            if value.is_null() { "unset".into() } else { cell::display(value).into() }
        };
        let mut rows = vec![];
        for change in &diff.parameters {
            let labels = json!({"stage": change.stage, "parameter": change.name});
            rows.push(self.row(labels, as_text(&change.a), as_text(&change.b))?);
        }
        Ok(rows)
    }

    fn metric_rows(&self, diff: &RunDiff) -> Result<Vec<Row>> {
        let mut rows = vec![];
        for change in &diff.metrics {
            let formatted =
                |stage: &RunStageEntry| json!(format::metrics(&stage.metrics).get(&change.name));
            let [old, new] = change.entries.map(formatted);
            // The bounds of an interval are shown beside their metric, and get no row of their own.
            if old.is_null() && new.is_null() {
                continue;
            }
            let delta = change.a.as_f64().zip(change.b.as_f64()).map(|(a, b)| format::change(a, b));
            let row = self.row(json!({"stage": change.stage, "metric": change.name}), old, new)?;
            rows.push(cell::with_columns(&row, json!({"change": delta}))?);
        }
        Ok(rows)
    }

    /// Returns a row with the columns of `labels`, followed by a column for each run.
    fn row(&self, labels: Value, in_a: Value, in_b: Value) -> Result<Row> {
        let mut row = to_row(labels)?;
        row.insert(format!("run {}", self.a.number), in_a);
        row.insert(format!("run {}", self.b.number), in_b);
        Ok(row)
    }
}

/// Returns whether `arm` is the name `stage` with further axes, as `sft@lr=1@seed=2` is of `sft@lr=1`.
fn is_arm_of(arm: &str, stage: &str) -> bool {
    let parts = || arm.split(['@', ',']);
    parts().next() == stage.split('@').next()
        && stage.split(['@', ',']).all(|part| parts().any(|other| other == part))
}

/// Returns a line that names the stages that only `run` has, if there are any.
fn only_in_line(run: &RunRecord, stages: &[&str]) -> Option<String> {
    if stages.is_empty() {
        return None;
    }
    let names = stages[..stages.len().min(MAX_STAGES_NAMED)].join(", ");
    let ellipsis = if stages.len() > MAX_STAGES_NAMED { ", …" } else { "" };
    let count = counted(stages.len(), "stage");
    Some(terminal::printable(&format!("{count} only in run {}: {names}{ellipsis}", run.number)))
}

/// Returns everything that configures a stage, as one flat map: its operator, parameters and
/// inputs, and optionally the hashes of its sources.
fn stage_config(stage: &RunStageEntry, include_sources: bool) -> Row {
    let pin = stage.key.filter(|_| stage.pinned).map(|key| short_hash(&key.to_string()));
    let mut config = Row::new();
    config.insert("op".to_owned(), json!(stage.op));
    config.insert("op version".to_owned(), json!(stage.version));
    config.insert("seed".to_owned(), json!(stage.seed));
    config.insert("pin".to_owned(), json!(pin));
    for (name, value) in format::flatten(&stage.with) {
        config.insert(name, value.clone());
    }
    for (name, producers) in &stage.inputs {
        config.insert(format!("input {name}"), producers.join(", ").into());
    }
    if include_sources {
        for (name, hash) in &stage.sources {
            let content = short_hash(&hash.to_string());
            config.insert(format!("content of source {name}"), content.into());
        }
    }
    config
}

fn raw_metrics(stage: &RunStageEntry) -> Row {
    stage.metrics.iter().map(|(name, &value)| (name.clone(), value.into())).collect()
}

/// Returns the entries whose values differ between `a` and `b`, in the order of `b`.
fn changed_values<'a>(entries: [&'a RunStageEntry; 2], a: &Row, b: &Row) -> Vec<ChangedValue<'a>> {
    // Where one of the two is an arm of the other, the change is listed under the arm.
    let stage = std::cmp::max_by_key(&entries[0].name, &entries[1].name, |name| name.len());
    let names: IndexSet<&String> = b.keys().chain(a.keys()).collect();
    let mut changes = vec![];
    for name in names {
        let old = a.get(name).cloned().unwrap_or_default();
        let new = b.get(name).cloned().unwrap_or_default();
        if old != new {
            changes.push(ChangedValue { stage, name: name.clone(), a: old, b: new, entries });
        }
    }
    changes
}
