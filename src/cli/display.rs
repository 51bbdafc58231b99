//! Numbers, tables and stages as people read them.

use comfy_table::{CellAlignment, ContentArrangement, Table, TableComponent, presets};
use console::{StyledObject, style};
use indexmap::{IndexMap, IndexSet};
use serde_json::Value;

use crate::engine::{Outcome, Status, Workflow};
use crate::store::Metrics;
use crate::table::{Row, cell};
use crate::text::shorten;

const MOST_IN_A_CELL: usize = 400;
const WIDTH_WITH_NO_TERMINAL: u16 = 140;

/// Users' text must not reach the terminal as commands.
pub fn printable(text: &str) -> String {
    text.replace("\r\n", "\n")
        .replace('\t', " ")
        .replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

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

pub fn metrics(metrics: &Metrics) -> Vec<(String, String)> {
    let shown =
        metrics.iter().filter(|(name, _)| !is_bound(name, |name| metrics.contains_key(name)));
    shown
        .map(|(name, &value)| {
            (printable(name), number(value) + &interval(name, |name| metrics.get(name).copied()))
        })
        .collect()
}

pub fn table(rows: &[Row]) -> String {
    let all: IndexSet<&str> = rows.iter().flat_map(Row::keys).map(String::as_str).collect();
    let is_numeric =
        |name: &str| rows.iter().filter_map(|row| cell::optional(row, name)).all(Value::is_number);
    let columns = Vec::from_iter(
        all.iter()
            .copied()
            .filter(|name| !is_bound(name, |name| all.contains(name) && is_numeric(name))),
    );
    let mut table = Table::new();
    let width =
        console::Term::stdout().size_checked().map_or(WIDTH_WITH_NO_TERMINAL, |(_, width)| width);
    table
        .load_preset(presets::NOTHING)
        .set_style(TableComponent::HeaderLines, '─')
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(width);
    table.set_header(columns.iter().map(|name| printable(name)));
    for row in rows {
        table.add_row(columns.iter().map(|&name| {
            let value = row.get(name).unwrap_or(&Value::Null);
            let text = value.as_f64().filter(|_| value.is_f64()).map_or_else(
                || printable(&shorten(cell::display(value).trim_end(), MOST_IN_A_CELL)),
                fraction,
            );
            text + &interval(name, |name| row.get(name)?.as_f64())
        }));
    }
    for (column, name) in table.column_iter_mut().zip(columns) {
        column.set_padding((0, 2));
        if is_numeric(name) {
            column.set_cell_alignment(CellAlignment::Right);
            column.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
        }
    }
    table.trim_fmt()
}

pub fn json(outcomes: &[Outcome]) -> String {
    format!("{:#}", serde_json::json!({"stages": outcomes}))
}

fn word(status: Status) -> String {
    format!("{status:?}").to_lowercase()
}

pub fn status(status: Status) -> StyledObject<String> {
    let word = style(word(status)).force_styling(true);
    match status {
        Status::Ran => word.green(),
        Status::Failed => word.red().bold(),
        Status::Stale => word.yellow(),
        Status::Cached | Status::Skipped | Status::Waiting => word.dim(),
    }
}

pub fn name_width(workflow: &Workflow) -> usize {
    workflow.steps.iter().map(|step| step.name.chars().count()).max().unwrap_or(0).min(24)
}

pub fn stage_line(word: StyledObject<String>, name: &str, width: usize, detail: &str) -> String {
    format!("{word:>7}  {name:width$}  {}", printable(detail)).trim_end().to_owned()
}

/// Such as `2 ran, 5 cached`.
pub fn tally(outcomes: &[Outcome]) -> String {
    let mut counts: IndexMap<String, usize> = IndexMap::new();
    outcomes.iter().for_each(|outcome| *counts.entry(word(outcome.status)).or_default() += 1);
    Vec::from_iter(counts.iter().map(|(word, count)| format!("{count} {word}"))).join(", ")
}
