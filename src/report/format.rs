//! Formats numbers, metrics and table cells as text, for both the report and the terminal.
//!
//! By convention, the confidence interval of a metric or column `X` is stored as `X_low` and
//! `X_high`. It is shown as `X [low, high]`, and its bounds get no entry of their own.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::Value;

use crate::engine::StageOutcome;
use crate::store::Metrics;
use crate::table::{Row, cell};
use crate::text::shorten;

const MAX_CELL_CHARS: usize = 400;

/// Formats a number briefly. A whole number, or one of 100 or more, has no decimals.
pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        _ => with_decimals(value),
    }
}

/// Formats a number with one or three decimals, or in scientific notation if it is tiny.
fn with_decimals(value: f64) -> String {
    match value.abs() {
        size if size >= 10.0 => format!("{value:.1}"),
        size if size >= 0.001 || size == 0.0 => format!("{value:.3}"),
        _ => format!("{value:.1e}"),
    }
}

/// Formats `new - old`, with a `+` if it is positive.
pub fn change(old: f64, new: f64) -> String {
    format!("{}{}", if new > old { "+" } else { "" }, number(new - old))
}

/// Formats a duration like `2.5s`, `45s`, `3m 05s` or `1h 20m`.
pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        0..10 => format!("{seconds:.1}s"),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        whole => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// Returns whether `name` is `X_low` or `X_high`, where `X` and both of its bounds exist.
fn is_interval_bound(name: &str, exists: impl Fn(&str) -> bool) -> bool {
    let stem = name.strip_suffix("_low").or(name.strip_suffix("_high"));
    stem.is_some_and(|stem| {
        ["", "_low", "_high"].iter().all(|suffix| exists(&format!("{stem}{suffix}")))
    })
}

/// Returns ` [low, high]` if `lookup` finds both bounds of `name`, and otherwise nothing.
fn interval_suffix(name: &str, lookup: impl Fn(&str) -> Option<f64>) -> String {
    let bounds = lookup(&format!("{name}_low")).zip(lookup(&format!("{name}_high")));
    bounds.map(|(low, high)| format!(" [{low:.3}, {high:.3}]")).unwrap_or_default()
}

/// Returns whether a metric is `pass@K`, which uses the gold answer to pick among samples.
pub fn is_ceiling(metric: &str) -> bool {
    metric.strip_prefix("pass@").is_some_and(|k| k.parse::<usize>().is_ok())
}

/// Formats each metric, with its interval if it has one.
pub fn metrics(metrics: &Metrics) -> IndexMap<String, String> {
    let mut formatted = IndexMap::new();
    for (name, &value) in metrics {
        if !is_interval_bound(name, |name| metrics.contains_key(name)) {
            let interval = interval_suffix(name, |name| metrics.get(name).copied());
            let remark = if is_ceiling(name) { " (ceiling)" } else { "" };
            formatted.insert(name.clone(), number(value) + &interval + remark);
        }
    }
    formatted
}

/// Returns metrics as a table row. A whole number without an interval is taken to be a count, and
/// becomes an integer so that it is shown without decimals.
pub fn metrics_row(metrics: &Metrics) -> Row {
    let mut row = Row::new();
    for (name, &value) in metrics {
        let is_count = value.fract() == 0.0 && !metrics.contains_key(&format!("{name}_low"));
        row.insert(name.clone(), if is_count { (value as i64).into() } else { value.into() });
    }
    row
}

/// Counts each label, in order of first appearance, as in `2 ran, 5 cached`.
pub fn tally(labels: impl IntoIterator<Item = String>) -> String {
    let mut counts: IndexMap<String, usize> = IndexMap::new();
    for label in labels {
        *counts.entry(label).or_default() += 1;
    }
    let parts: Vec<String> =
        counts.iter().map(|(label, count)| format!("{count} {label}")).collect();
    parts.join(", ")
}

pub fn status_tally(outcomes: &[StageOutcome]) -> String {
    tally(outcomes.iter().map(StageOutcome::status_label))
}

/// Returns the leaves of nested maps, each with its dotted path, such as `lora.rank`. A list or an
/// empty map counts as a leaf.
pub fn flatten(map: &Value) -> Vec<(String, &Value)> {
    let mut leaves = vec![];
    for (key, value) in map.as_object().into_iter().flatten() {
        let nested = flatten(value);
        if nested.is_empty() {
            leaves.push((key.clone(), value));
        }
        for (path, leaf) in nested {
            leaves.push((format!("{key}.{path}"), leaf));
        }
    }
    leaves
}

/// One column of a table as text, with a cell for every row.
#[derive(Serialize)]
pub struct FormattedColumn {
    pub name: String,
    /// Whether every value that is present is a number. Such a column is aligned to the right.
    pub is_numeric: bool,
    pub cells: Vec<String>,
}

/// Formats rows as columns, in order of first appearance. Intervals share their value's column.
pub fn columns(rows: &[Row]) -> Vec<FormattedColumn> {
    let names: IndexSet<&str> = rows.iter().flat_map(Row::keys).map(String::as_str).collect();
    let is_numeric = |name: &str| present_values(rows, name).all(Value::is_number);
    let mut columns = vec![];
    for &name in &names {
        if is_interval_bound(name, |name| names.contains(name) && is_numeric(name)) {
            continue;
        }
        let numbers: Vec<f64> = present_values(rows, name).filter_map(Value::as_f64).collect();
        let keep_exact = look_like_hyperparameters(&numbers);
        columns.push(FormattedColumn {
            name: name.to_owned(),
            is_numeric: is_numeric(name),
            cells: rows.iter().map(|row| format_cell(row, name, keep_exact)).collect(),
        });
    }
    columns
}

fn present_values<'a>(rows: &'a [Row], column: &str) -> impl Iterator<Item = &'a Value> {
    rows.iter().filter_map(move |row| cell::optional(row, column))
}

/// Formats one cell with its interval. A float is rounded unless `keep_exact` is set.
fn format_cell(row: &Row, column: &str, keep_exact: bool) -> String {
    let text = match row.get(column).unwrap_or(&Value::Null) {
        Value::Number(number) if number.is_f64() && !keep_exact => {
            with_decimals(number.as_f64().unwrap_or_default())
        }
        value => shorten(cell::display(value).trim_end(), MAX_CELL_CHARS),
    };
    text + &interval_suffix(column, |name| row.get(name)?.as_f64())
}

/// Returns whether these are round numbers, such as learning rates, that three decimals would
/// misstate. Each has at most two significant digits, and some need more than three decimals.
fn look_like_hyperparameters(values: &[f64]) -> bool {
    let round_trips = |value: &f64, text: String| text.parse() == Ok(*value);
    values.iter().all(|value| round_trips(value, format!("{value:.1e}")))
        && !values.iter().all(|value| round_trips(value, format!("{value:.3}")))
}
