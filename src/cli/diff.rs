use std::io::Write;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::{Value, json};

use super::failure::Failure;
use super::project::Cache;
use super::{display, runs};
use crate::report::format;
use crate::store::Store;
use crate::store::runs::{Entry, Run};
use crate::table::{Row, cell, to_row};
use crate::text::counted;

/// A measure of the machine, which differs whenever a stage runs again.
const TIMING: &str = "tokens_per_second";
const MOST_STAGES_NAMED: usize = 12;

/// Say what changed between two runs, in parameters and in metrics
#[derive(clap::Args)]
pub struct Arguments {
    /// The earlier run's number [default: the run before B, of the same pipeline]
    a: Option<usize>,
    /// The later run's number [default: the newest]
    b: Option<usize>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: Cache,
}

#[derive(Serialize)]
struct Change<'a> {
    stage: &'a str,
    name: String,
    a: Value,
    b: Value,
}

#[derive(Default, Serialize)]
struct Difference<'a> {
    only_in_a: Vec<&'a str>,
    only_in_b: Vec<&'a str>,
    parameters: Vec<Change<'a>>,
    metrics: Vec<Change<'a>>,
}

pub fn diff(Arguments { a, b, json, cache }: Arguments) -> Result<(), Failure> {
    let [a, b] = pair(&cache.existing(None)?, a, b)?;
    let stages = [&a, &b].map(|run| {
        IndexMap::<&str, &Entry>::from_iter(run.stages.iter().map(|stage| (&*stage.name, stage)))
    });
    let (difference, mut out) = (Difference::new(&stages), std::io::stdout());
    if json {
        let whole = cell::with(&to_row(json!({"a": a.number, "b": b.number}))?, json!(difference))?;
        return Ok(writeln!(out, "{:#}", Value::from(whole))?);
    }

    let titles = [&a, &b].map(|run| format!("run {}", run.number));
    let row = |first: Value, [old, new]: [Value; 2]| {
        cell::with(&to_row(first)?, json!({&titles[0]: old, &titles[1]: new}))
    };
    let overview = runs::overview(&a)
        .into_iter()
        .zip(runs::overview(&b))
        .filter(|(old, new)| old != new || old.0 == "command");
    let overview =
        overview.map(|((name, old), (_, new))| row(json!({"": name}), [old.into(), new.into()]));
    let parameters = difference.parameters.iter().map(|Change { stage, name, a, b }| {
        let spelt = |value: &Value| {
            if value.is_null() { "unset".into() } else { cell::display(value).into() }
        };
        row(json!({"stage": stage, "parameter": name}), [spelt(a), spelt(b)])
    });
    let metrics = difference.metrics.iter().filter_map(|Change { stage, name, a, b }| {
        let shown = stages
            .each_ref()
            .map(|stages| json!(format::metrics(&stages[stage].metrics).get(name)));
        let change = b
            .as_f64()
            .zip(a.as_f64())
            .map(|(b, a)| format!("{}{}", if b > a { "+" } else { "" }, format::number(b - a)));
        // The bounds of an interval are shown with their figure.
        let row = shown
            .iter()
            .any(|one| !one.is_null())
            .then(|| row(json!({"stage": stage, "metric": name}), shown))?;
        Some(row.and_then(|row| cell::with(&row, json!({"change": change}))))
    });
    let tables: [(Result<Vec<Row>>, _); 3] = [
        (overview.collect(), ""),
        (parameters.collect(), "no parameter, input or source differs"),
        (metrics.collect(), "no metric differs"),
    ];
    let mut parts = vec![];
    for (rows, otherwise) in tables {
        parts.push(
            Some(rows?)
                .filter(|rows| !rows.is_empty())
                .map_or(otherwise.to_owned(), |rows| display::table(&rows)),
        );
    }
    for (title, only) in titles.iter().zip([&difference.only_in_a, &difference.only_in_b]) {
        let names = only[..only.len().min(MOST_STAGES_NAMED)].join(", ");
        let more = if only.len() > MOST_STAGES_NAMED { ", …" } else { "" };
        parts.extend((!only.is_empty()).then(|| {
            display::printable(&format!(
                "{} only in {title}: {names}{more}",
                counted(only.len(), "stage")
            ))
        }));
    }
    Ok(writeln!(out, "{}", parts.join("\n\n"))?)
}

fn pair(store: &Store, a: Option<usize>, b: Option<usize>) -> Result<[Run; 2], Failure> {
    let too_few = || {
        Failure::Usage(
            "there is no earlier run of this pipeline to compare with; name two runs".to_owned(),
        )
    };
    let b = b.map_or_else(|| store.runs().next().ok_or_else(too_few), |b| runs::find(store, b))?;
    let is_before = |run: &Run| run.number < b.number && run.start.pipeline == b.start.pipeline;
    let a = a.map_or_else(
        || store.runs().find(is_before).ok_or_else(too_few),
        |a| runs::find(store, a),
    )?;
    if a.number == b.number {
        return Err(Failure::Usage(format!("both are run {}; name two runs", a.number)));
    }
    Ok([a, b])
}

impl<'a> Difference<'a> {
    fn new([a, b]: &[IndexMap<&'a str, &'a Entry>; 2]) -> Self {
        let only = |own: &IndexMap<&'a str, _>, other: &IndexMap<&str, _>| {
            own.keys().copied().filter(|name| !other.contains_key(name)).collect()
        };
        let mut difference =
            Self { only_in_a: only(a, b), only_in_b: only(b, a), ..Self::default() };
        for (&stage, &new) in b {
            let Some(&old) = a.get(stage) else { continue };
            // A stage that failed has no metrics, and its sources are not known.
            let have_results = !old.outputs.is_empty() && !new.outputs.is_empty();
            difference
                .parameters
                .extend(changes(stage, [old, new].map(|entry| settings(entry, have_results))));
            let metrics = [old, new].map(|entry| {
                entry.metrics.iter().map(|(name, &value)| (name.clone(), value.into())).collect()
            });
            difference.metrics.extend(
                changes(stage, metrics)
                    .filter(|change| have_results && !change.name.ends_with(TIMING)),
            );
        }
        difference
    }
}

/// All that a stage was told to do, by name.
fn settings(stage: &Entry, with_sources: bool) -> Row {
    let pin = stage.key.filter(|_| stage.pinned).map(|key| runs::short(&key.to_string()));
    let own = [
        ("op", json!(stage.op)),
        ("op version", json!(stage.version)),
        ("seed", json!(stage.seed)),
        ("pin", json!(pin)),
    ];
    let mut settings = Row::from_iter(own.map(|(name, value)| (name.to_owned(), value)));
    settings.extend(
        format::flatten(&stage.with).into_iter().map(|(name, value)| (name, value.clone())),
    );
    settings.extend(
        stage.inputs.iter().map(|(name, wires)| (format!("input {name}"), wires.join(", ").into())),
    );
    let sources = stage.sources.iter().filter(|_| with_sources);
    settings.extend(sources.map(|(name, hash)| {
        (format!("content of source {name}"), runs::short(&hash.to_string()).into())
    }));
    settings
}

fn changes(stage: &str, [a, b]: [Row; 2]) -> impl Iterator<Item = Change<'_>> {
    let names = IndexSet::<String>::from_iter(b.keys().chain(a.keys()).cloned());
    let all = names.into_iter().map(move |name| {
        let [a, b] = [&a, &b].map(|row| row.get(&name).cloned().unwrap_or_default());
        Change { stage, name, a, b }
    });
    all.filter(|change| change.a != change.b)
}
