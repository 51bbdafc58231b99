//! Reads one sheet of an Excel workbook, by saving it as CSV. Headers, titles and types are thus
//! found as they would be in that file.

use std::io::BufReader;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use calamine::{DataRef, ExcelDateTime, Reader, SheetVisible, Xlsx};

use crate::table::read::{DataFile, ReadOptions, RowSink};
use crate::text::{counted, quoted, suggest};

/// Excel's own limits.
const MAX_ROWS: u32 = 1 << 20;
const MAX_COLUMNS: u32 = 1 << 14;
/// The most cells, blank ones included, in the rectangle that holds a sheet's values.
const MAX_CELLS: u64 = 200_000_000;

type Workbook = Xlsx<BufReader<fs_err::File>>;

pub fn read(file: DataFile, options: ReadOptions, sink: RowSink) -> Result<Vec<String>> {
    ensure!(!file.is_gzip, "a workbook is compressed already; unpack it with gunzip");
    let mut workbook =
        Xlsx::new(BufReader::new(fs_err::File::open(file.path)?)).map_err(|error| {
            anyhow!("it is not an .xlsx workbook ({error}); save it as one, without a password")
        })?;
    let mut notes = vec![];
    let sheet = choose_sheet(&workbook, options.sheet, &mut notes)?;
    let in_sheet = || format!("the sheet `{sheet}`");
    let csv = tempfile::NamedTempFile::new()?;
    notes.extend(save_as_csv(&mut workbook, &sheet, csv.path()).with_context(in_sheet)?);
    let options = ReadOptions { separator: Some(','), literal_quotes: false, ..options };
    notes.extend(
        super::csv::read(DataFile { path: csv.path(), is_gzip: false }, b',', options, sink)
            .with_context(in_sheet)?,
    );
    Ok(notes)
}

fn choose_sheet(
    workbook: &Workbook,
    wanted: Option<&str>,
    notes: &mut Vec<String>,
) -> Result<String> {
    let names = workbook.sheet_names();
    if let Some(wanted) = wanted {
        ensure!(
            names.iter().any(|name| name == wanted),
            "there is no sheet `{wanted}`; {}",
            suggest(wanted, &names)
        );
        return Ok(wanted.to_owned());
    }
    let sheets =
        workbook.sheets_metadata().iter().filter(|sheet| sheet.visible == SheetVisible::Visible);
    let visible: Vec<&String> = sheets.map(|sheet| &sheet.name).collect();
    let (first, others) = visible.split_first().context("it has no visible sheet")?;
    if !others.is_empty() {
        notes.push(format!(
            "the sheet `{first}` is read, and not {}; `sheet` chooses one",
            quoted(others)
        ));
    }
    Ok((*first).clone())
}

/// Calls `visit` with the row, the column and the value of each cell that has one, in order.
fn for_each_cell(
    workbook: &mut Workbook,
    sheet: &str,
    mut visit: impl FnMut(u32, u32, &DataRef) -> Result<()>,
) -> Result<()> {
    let mut cells = workbook.worksheet_cells_reader(sheet)?;
    while let Some(cell) = cells.next_cell()? {
        let (row, column) = cell.get_position();
        ensure!(row < MAX_ROWS && column < MAX_COLUMNS, "it has a cell beyond Excel's limits");
        if *cell.get_value() != DataRef::Empty {
            visit(row, column, cell.get_value())?;
        }
    }
    Ok(())
}

/// Writes the columns that have values. Returns a note if some cells hold errors.
fn save_as_csv(workbook: &mut Workbook, sheet: &str, path: &Path) -> Result<Option<String>> {
    let (mut first_column, mut last_column, mut last_row) = (MAX_COLUMNS, 0, 0);
    for_each_cell(workbook, sheet, |row, column, _| {
        (first_column, last_column, last_row) =
            (first_column.min(column), last_column.max(column), last_row.max(row));
        Ok(())
    })?;
    let width = (last_column + 1).saturating_sub(first_column).max(1);
    ensure!(
        u64::from(width) * u64::from(last_row + 1) <= MAX_CELLS,
        "its values span over {MAX_CELLS} cells; remove any that lie far outside the table"
    );

    let mut writer = csv::Writer::from_path(path)?;
    let mut record = vec![String::new(); width as usize];
    let (mut current_row, mut num_errors, mut first_error_row) = (0, 0, None);
    for_each_cell(workbook, sheet, |row, column, value| {
        ensure!(
            row >= current_row,
            "its rows are out of order; open it in a spreadsheet, and save it again"
        );
        for _ in std::mem::replace(&mut current_row, row)..row {
            writer.write_record(record.iter_mut().map(std::mem::take))?;
        }
        if matches!(value, DataRef::Error(_)) {
            num_errors += 1;
            first_error_row.get_or_insert(row + 1);
        }
        record[(column - first_column) as usize] = cell_text(value);
        Ok(())
    })?;
    writer.write_record(record)?;
    writer.flush()?;
    Ok(first_error_row.map(|row| {
        format!(
            "an error such as #N/A is read as blank in {}, first in row {row}",
            counted(num_errors, "cell")
        )
    }))
}

fn cell_text(value: &DataRef) -> String {
    match value {
        DataRef::SharedString(text) => (*text).to_owned(),
        DataRef::String(text) | DataRef::DateTimeIso(text) | DataRef::DurationIso(text) => {
            text.clone()
        }
        DataRef::Int(number) => number.to_string(),
        // A spreadsheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
        DataRef::Float(number) => format!("{number:.14e}").parse().unwrap_or(*number).to_string(),
        DataRef::Bool(value) => value.to_string(),
        DataRef::DateTime(time) => time_text(time),
        DataRef::Error(_) | DataRef::Empty => String::new(),
    }
}

/// Writes a date, a time of day or both as in ISO 8601.
fn time_text(time: &ExcelDateTime) -> String {
    let days = time.as_f64();
    if time.is_duration() || days < 1.0 {
        let seconds = (days * 86_400.0).round() as i64;
        return format!(
            "{:02}:{:02}:{:02}",
            seconds / 3600,
            (seconds / 60 % 60).abs(),
            (seconds % 60).abs()
        );
    }
    let (year, month, day, hour, minute, second, _) = time.to_ymd_hms_milli();
    let date = format!("{year:04}-{month:02}-{day:02}");
    if days.fract() == 0.0 { date } else { format!("{date}T{hour:02}:{minute:02}:{second:02}") }
}
