//! Tables and stages as a terminal shows them.

use comfy_table::{
    CellAlignment, ColumnConstraint, ContentArrangement, Table, TableComponent, presets,
};
use console::{StyledObject, measure_text_width, style};

use crate::engine::{StageOutcome, StageStatus, Workflow};
use crate::report::format::{self, Column};
use crate::table::Row;

const WIDTH_WITH_NO_TERMINAL: usize = 140;
/// Text is wrapped, but no narrower than this.
const LEAST_FOR_TEXT: usize = 24;
const GAP: usize = 2;

/// Users' text must not reach the terminal as commands.
pub fn printable(text: &str) -> String {
    text.replace("\r\n", "\n")
        .replace('\t', " ")
        .replace(|c: char| c.is_control() && c != '\n', "\u{fffd}")
}

fn terminal_width() -> usize {
    let given = std::env::var("COLUMNS").ok().and_then(|width| width.parse::<u16>().ok());
    let width = console::Term::stdout().size_checked().map(|(_, width)| width).or(given);
    width.map_or(WIDTH_WITH_NO_TERMINAL, usize::from)
}

fn widest(column: &Column) -> usize {
    let lines = column.cells.iter().chain([&column.name]).flat_map(|cell| cell.lines());
    lines.map(measure_text_width).max().unwrap_or(0)
}

fn least_width(column: &Column) -> usize {
    GAP + if column.is_numeric { widest(column) } else { widest(column).min(LEAST_FOR_TEXT) }
}

/// What is too wide comes as a block for each row if it is prose, and otherwise as several tables.
pub fn table(rows: &[Row]) -> String {
    let (columns, width) = (format::columns(rows), terminal_width());
    let fits =
        |columns: &[&Column]| columns.iter().copied().map(least_width).sum::<usize>() <= width;
    if !fits(&Vec::from_iter(&columns))
        && columns.iter().any(|column| widest(column) > 2 * LEAST_FOR_TEXT)
    {
        let block = |row: usize| {
            let filled = columns.iter().filter(|column| !column.cells[row].is_empty());
            pairs(filled.map(|column| (&column.name, &column.cells[row])))
        };
        return Vec::from_iter((0..rows.len()).map(block)).join("\n\n");
    }
    let (mut parts, mut part) = (vec![], vec![]);
    for column in &columns {
        part.push(column);
        if part.len() > 2 && !fits(&part) {
            parts.push(grid(&part[..part.len() - 1], true));
            part = vec![&columns[0], column];
        }
    }
    parts.push(grid(&part, true));
    parts.join("\n\n")
}

/// Names beside their values.
pub fn pairs(pairs: impl IntoIterator<Item = (impl ToString, impl ToString)>) -> String {
    let (names, values) =
        pairs.into_iter().map(|(name, value)| (name.to_string(), value.to_string())).unzip();
    let column = |cells| Column { name: String::new(), is_numeric: false, cells };
    grid(&[&column(names), &column(values)], false)
}

fn grid(columns: &[&Column], has_header: bool) -> String {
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
        drawn.set_padding((0, GAP as u16));
        if column.is_numeric {
            drawn.set_cell_alignment(CellAlignment::Right);
        }
        if least_width(column) >= widest(column) + GAP {
            drawn.set_constraint(ColumnConstraint::ContentWidth);
        }
    }
    table.trim_fmt()
}

pub fn status(outcome: &StageOutcome) -> StyledObject<String> {
    let word = style(outcome.word()).force_styling(true);
    match outcome.status {
        _ if outcome.pinned => word.magenta().bold(),
        StageStatus::Ran => word.green(),
        StageStatus::Failed => word.red().bold(),
        StageStatus::Stale => word.yellow(),
        StageStatus::Cached | StageStatus::Skipped | StageStatus::Waiting => word.dim(),
    }
}

pub fn name_width(workflow: &Workflow) -> usize {
    workflow.stages.iter().map(|step| step.name.chars().count()).max().unwrap_or(0).min(32)
}

pub fn stage_line(word: StyledObject<String>, name: &str, width: usize, detail: &str) -> String {
    format!("{word:>7}  {name:width$}  {}", printable(detail)).trim_end().to_owned()
}
