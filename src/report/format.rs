//! Numbers and tables as text, for a page and for a terminal alike.

use indexmap::{IndexMap, IndexSet};
use serde::Serialize;
use serde_json::Value;

use crate::engine::StageOutcome;
use crate::store::Metrics;
use crate::table::{Row, cell};
use crate::text::shorten;

const MOST_IN_A_CELL: usize = 400;

pub fn number(value: f64) -> String {
    match value.abs() {
        size if size >= 100.0 || size.fract() == 0.0 => format!("{value:.0}"),
        _ => fraction(value),
    }
}

fn fraction(value: f64) -> String {
    match value.abs() {
        size if size >= 10.0 => format!("{value:.1}"),
        size if size >= 0.001 || size == 0.0 => format!("{value:.3}"),
        _ => format!("{value:.1e}"),
    }
}

pub fn duration(seconds: f64) -> String {
    match seconds.round() as u64 {
        0..10 => format!("{seconds:.1}s"),
        whole @ 10..60 => format!("{whole}s"),
        whole @ 60..3600 => format!("{}m {:02}s", whole / 60, whole % 60),
        whole => format!("{}h {:02}m", whole / 3600, whole / 60 % 60),
    }
}

/// Whether `name` is `X_low` or `X_high` for an `X` that exists, and so is shown with that.
fn is_bound(name: &str, exists: impl Fn(&str) -> bool) -> bool {
    let stem = name.strip_suffix("_low").or(name.strip_suffix("_high"));
    stem.is_some_and(|stem| {
        ["", "_low", "_high"].iter().all(|suffix| exists(&format!("{stem}{suffix}")))
    })
}

fn interval(name: &str, value: impl Fn(&str) -> Option<f64>) -> String {
    let bounds = value(&format!("{name}_low")).zip(value(&format!("{name}_high")));
    bounds.map(|(low, high)| format!(" [{low:.3}, {high:.3}]")).unwrap_or_default()
}

/// Each name with its value, and with its interval if it has one.
pub fn metrics(metrics: &Metrics) -> IndexMap<String, String> {
    let shown =
        metrics.iter().filter(|(name, _)| !is_bound(name, |name| metrics.contains_key(name)));
    let figure =
        |name: &str, value| number(value) + &interval(name, |name| metrics.get(name).copied());
    shown.map(|(name, &value)| (name.clone(), figure(name, value))).collect()
}

/// Counts stay whole numbers.
pub fn row(metrics: &Metrics) -> Row {
    let is_count = |name: &str, value: f64| {
        value.fract() == 0.0 && !metrics.contains_key(&format!("{name}_low"))
    };
    let cell =
        |name, value: f64| if is_count(name, value) { (value as i64).into() } else { value.into() };
    metrics.iter().map(|(name, &value)| (name.clone(), cell(name, value))).collect()
}

/// Such as `2 ran, 5 cached`.
pub fn tally(words: impl IntoIterator<Item = String>) -> String {
    let mut counts: IndexMap<String, usize> = IndexMap::new();
    words.into_iter().for_each(|word| *counts.entry(word).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(word, count)| format!("{count} {word}"))).join(", ")
}

pub fn statuses(outcomes: &[StageOutcome]) -> String {
    tally(outcomes.iter().map(StageOutcome::word))
}

/// Every value that is not in a map, by the keys that lead to it.
pub fn flatten(value: &Value) -> Vec<(String, &Value)> {
    let entries = value.as_object().into_iter().flatten();
    let flat = entries.flat_map(|(key, value)| match flatten(value) {
        inner if inner.is_empty() => vec![(key.clone(), value)],
        inner => inner.into_iter().map(|(rest, value)| (format!("{key}.{rest}"), value)).collect(),
    });
    flat.collect()
}

#[derive(Serialize)]
pub struct Column {
    pub name: String,
    pub is_numeric: bool,
    pub cells: Vec<String>,
}

/// The bounds of an interval stand in the column of their figure.
pub fn columns(rows: &[Row]) -> Vec<Column> {
    let all: IndexSet<&str> = rows.iter().flat_map(Row::keys).map(String::as_str).collect();
    let values =
        |name: &str| Vec::from_iter(rows.iter().filter_map(|row| cell::optional(row, name)));
    let is_numeric = |name: &str| values(name).into_iter().all(Value::is_number);
    let shown =
        all.iter().filter(|name| !is_bound(name, |name| all.contains(name) && is_numeric(name)));
    let column = |&name: &&str| {
        let is_exact =
            are_settings(&Vec::from_iter(values(name).into_iter().filter_map(Value::as_f64)));
        let cells = rows.iter().map(|row| {
            let text = match row.get(name).unwrap_or(&Value::Null) {
                Value::Number(number) if number.is_f64() && !is_exact => {
                    fraction(number.as_f64().unwrap_or_default())
                }
                value => shorten(cell::display(value).trim_end(), MOST_IN_A_CELL),
            };
            text + &interval(name, |name| row.get(name)?.as_f64())
        });
        Column { name: name.to_owned(), is_numeric: is_numeric(name), cells: cells.collect() }
    };
    shown.map(column).collect()
}

/// Whether these are round numbers, such as learning rates, that three decimals would misstate.
fn are_settings(values: &[f64]) -> bool {
    let survives = |value: &f64, spelt: String| spelt.parse() == Ok(*value);
    values.iter().all(|value| survives(value, format!("{value:.1e}")))
        && !values.iter().all(|value| survives(value, format!("{value:.3}")))
}
