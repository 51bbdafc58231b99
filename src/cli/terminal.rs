//! Lays out tables and the status lines of stages for a terminal.

use comfy_table::{
    CellAlignment, ColumnConstraint, ContentArrangement, Table, TableComponent, presets,
};
use console::{StyledObject, measure_text_width, style};

use crate::engine::{StageOutcome, StageStatus, Workflow};
use crate::report::format::{self, FormattedColumn};
use crate::table::Row;

/// The width to assume when there is no terminal and `COLUMNS` is not set.
const DEFAULT_WIDTH: usize = 140;
/// A column of text may be wrapped, but to no less than this width.
const MIN_TEXT_WIDTH: usize = 24;
const COLUMN_GAP: usize = 2;
/// Stage names are padded to the longest one, up to this width.
const MAX_NAME_WIDTH: usize = 32;
/// This many digits identify a cache key for `pin`, and a commit for git.
const SHORT_HASH_LEN: usize = 12;

/// Replaces control characters, so that text from files and models cannot send escape sequences
/// to the terminal.
pub fn printable(text: &str) -> String {
    text.replace("\r\n", "\n")
        .replace('\t', " ")
        .replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

pub fn short_hash(hash: &str) -> String {
    hash.chars().take(SHORT_HASH_LEN).collect()
}

/// Lays out rows to fit the terminal. If they are too wide and hold long text, each row becomes a
/// block of names and values. Other wide rows are split into several tables, each of which repeats
/// the first column.
pub fn table(rows: &[Row]) -> String {
    let columns = format::columns(rows);
    let width = terminal_width();
    let has_long_text = || columns.iter().any(|column| content_width(column) > 2 * MIN_TEXT_WIDTH);
    if !fits(&columns, width) && has_long_text() {
        let blocks: Vec<String> = (0..rows.len()).map(|row| row_block(&columns, row)).collect();
        return blocks.join("\n\n");
    }
    split_table(&columns)
}

/// Lays out columns as one table, or as several that repeat the first column if they are too wide.
pub fn split_table(columns: &[FormattedColumn]) -> String {
    let width = terminal_width();
    let mut tables = vec![];
    let mut pending = vec![];
    for column in columns {
        pending.push(column);
        if pending.len() > 2 && !fits(pending.iter().copied(), width) {
            tables.push(grid(&pending[..pending.len() - 1], true));
            pending = vec![&columns[0], column];
        }
    }
    tables.push(grid(&pending, true));
    tables.join("\n\n")
}

/// Lays out names beside their values, in two columns without a header.
pub fn name_value_table(pairs: impl IntoIterator<Item = (impl ToString, impl ToString)>) -> String {
    let (names, values) =
        pairs.into_iter().map(|(name, value)| (name.to_string(), value.to_string())).unzip();
    let column = |cells| FormattedColumn { name: String::new(), is_numeric: false, cells };
    grid(&[&column(names), &column(values)], false)
}

/// Lays out the non-empty cells of one row, each beside its column's name.
fn row_block(columns: &[FormattedColumn], row: usize) -> String {
    let filled = columns.iter().filter(|column| !column.cells[row].is_empty());
    name_value_table(filled.map(|column| (&column.name, &column.cells[row])))
}

fn terminal_width() -> usize {
    let from_terminal = console::Term::stdout().size_checked().map(|(_, width)| width);
    let from_env = std::env::var("COLUMNS").ok().and_then(|width| width.parse::<u16>().ok());
    from_terminal.or(from_env).map_or(DEFAULT_WIDTH, usize::from)
}

/// Returns the width of the column's longest line, counting its header.
fn content_width(column: &FormattedColumn) -> usize {
    let lines = column.cells.iter().chain([&column.name]).flat_map(|cell| cell.lines());
    lines.map(measure_text_width).max().unwrap_or(0)
}

/// Returns the least space that the column needs, with its gap. Numbers are never wrapped.
fn min_width(column: &FormattedColumn) -> usize {
    let content = content_width(column);
    COLUMN_GAP + if column.is_numeric { content } else { content.min(MIN_TEXT_WIDTH) }
}

fn fits<'a>(columns: impl IntoIterator<Item = &'a FormattedColumn>, width: usize) -> bool {
    columns.into_iter().map(min_width).sum::<usize>() <= width
}

/// Draws the columns as one table, and wraps those that hold long text.
fn grid(columns: &[&FormattedColumn], has_header: bool) -> String {
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_style(TableComponent::HeaderLines, '─')
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(terminal_width() as u16);
    if has_header {
        table.set_header(columns.iter().map(|column| printable(&column.name)));
    }
    for row in 0..columns.first().map_or(0, |column| column.cells.len()) {
        table.add_row(columns.iter().map(|column| printable(&column.cells[row])));
    }
    for (drawn, column) in table.column_iter_mut().zip(columns) {
        drawn.set_padding((0, COLUMN_GAP as u16));
        if column.is_numeric {
            drawn.set_cell_alignment(CellAlignment::Right);
        }
        if min_width(column) >= content_width(column) + COLUMN_GAP {
            drawn.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table.trim_fmt()
}

/// Returns the stage's status in colour. Styling is forced here, and the `anstream` writer removes
/// it where colour is not wanted.
pub fn styled_status(outcome: &StageOutcome) -> StyledObject<String> {
    let label = style(outcome.status_label()).force_styling(true);
    match outcome.status {
        _ if outcome.pinned => label.magenta().bold(),
        StageStatus::Ran => label.green(),
        StageStatus::Failed => label.red().bold(),
        StageStatus::Stale => label.yellow(),
        StageStatus::Cached | StageStatus::Skipped | StageStatus::Waiting => label.dim(),
    }
}

/// Returns the width to which `stage_line` should pad the names of this workflow's stages.
pub fn name_width(workflow: &Workflow) -> usize {
    let longest = workflow.stages.iter().map(|stage| stage.name.chars().count()).max();
    longest.unwrap_or(0).min(MAX_NAME_WIDTH)
}

/// Returns a line such as `  stale  sft  lr: 0.001 → 0.002`.
pub fn stage_line(
    label: StyledObject<String>,
    name: &str,
    name_width: usize,
    detail: &str,
) -> String {
    format!("{label:>7}  {name:name_width$}  {}", printable(detail)).trim_end().to_owned()
}
