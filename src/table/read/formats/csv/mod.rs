//! Reads CSV and TSV files, as spreadsheets and people save them.
//!
//! The file is streamed several times: to find its header, to check its quotes, to infer the types of
//! its columns, and then to make the rows.

mod column_type;
mod doubts;
mod layout;
mod records;

use anyhow::{Result, bail, ensure};

use self::column_type::ColumnType;
use self::doubts::DoubtFinder;
use self::layout::CsvLayout;
use self::records::{find_stray_quote, line_at};
use crate::table::Row;
use crate::table::read::{DataFile, ReadOptions, RowSink};
use crate::text::suggest;

/// The columns that a model or a grader reads as text, in which `3.10` must not become `3.1`.
const NEVER_NUMERIC_COLUMNS: [&str; 10] = [
    "prompt",
    "completion",
    "text",
    "question",
    "answer",
    "instruction",
    "input",
    "output",
    "chosen",
    "rejected",
];

/// Reads the file with the separator that it turns out to use. `default_separator` is tried first.
pub fn read(
    file: DataFile,
    default_separator: u8,
    options: ReadOptions,
    sink: RowSink,
) -> Result<Vec<String>> {
    let Some(layout) = CsvLayout::detect(file, default_separator, options)? else {
        return Ok(vec![]);
    };
    let names = &layout.column_names;
    if let Some(unknown) = options.text_columns.iter().find(|name| !names.contains(name)) {
        bail!(
            "`text_columns` names `{unknown}`, which the header lacks; {}",
            suggest(unknown, names)
        );
    }
    if layout.quoting
        && let Some(offset) = find_stray_quote(file, layout.separator)?
    {
        bail!(
            "line {} opens a quote that does not enclose a whole cell; close it, or set \
             `literal_quotes: true` if quotes are part of the text",
            line_at(file, offset)
        );
    }
    let types = infer_column_types(file, &layout, options)?;
    let may_be_numeric = |(name, column_type): (&String, &ColumnType)| {
        *column_type == ColumnType::Text
            && !options.text_columns.contains(name)
            && !is_never_numeric(name, options)
    };
    let mut doubts = DoubtFinder::new(&types, names.iter().zip(&types).map(may_be_numeric));
    for record in layout.data_records(file)? {
        let record = record?;
        sink(make_row(&record, names, &types))?;
        doubts.add(record);
    }
    Ok(doubts.notes(file, names, options.header_row.is_some()))
}

/// Returns whether the column `name` is one that models read, under the name that it will be given.
fn is_never_numeric(name: &String, options: ReadOptions) -> bool {
    is_text_column(options.rename.and_then(|rename| rename.get(name)).unwrap_or(name))
}

fn is_text_column(name: &str) -> bool {
    NEVER_NUMERIC_COLUMNS.iter().any(|column| column.eq_ignore_ascii_case(name))
}

/// Returns the type of each column, and fails if a column has values but no name.
fn infer_column_types(
    file: DataFile,
    layout: &CsvLayout,
    options: ReadOptions,
) -> Result<Vec<ColumnType>> {
    let initial_type = |name| {
        if options.text_columns.contains(name) { ColumnType::Text } else { ColumnType::Empty }
    };
    let mut types: Vec<ColumnType> = layout.column_names.iter().map(initial_type).collect();
    for record in layout.data_records(file)? {
        for (column_type, cell) in types.iter_mut().zip(&record?) {
            *column_type = column_type.widen(cell);
        }
    }
    for (index, (name, column_type)) in layout.column_names.iter().zip(&mut types).enumerate() {
        // pandas leaves its first column, the index, without a name.
        let may_be_unnamed =
            index == 0 || *column_type == ColumnType::Empty || options.header_row.is_some();
        ensure!(
            may_be_unnamed || !name.is_empty(),
            "column {} has values but no name on line {}; name it, or set `header_row`",
            index + 1,
            line_at(file, layout.header_offset)
        );
        if *column_type == ColumnType::Number && is_never_numeric(name, options) {
            *column_type = ColumnType::Text;
        }
    }
    Ok(types)
}

fn make_row(record: &csv::StringRecord, names: &[String], types: &[ColumnType]) -> Row {
    let mut row = Row::new();
    for (index, (name, &column_type)) in names.iter().zip(types).enumerate() {
        // Spreadsheets leave columns with neither a name nor a value.
        if name.is_empty() && column_type == ColumnType::Empty {
            continue;
        }
        let name = if name.is_empty() { format!("column_{}", index + 1) } else { name.clone() };
        row.insert(name, column_type.parse(record.get(index).unwrap_or_default()));
    }
    row
}
