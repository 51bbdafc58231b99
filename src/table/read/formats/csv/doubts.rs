//! Looks for signs that a CSV file does not mean what it was read as, and words a note for each.

use std::collections::HashMap;
use std::sync::LazyLock;

use csv::StringRecord;
use regex::Regex;

use super::column_type::ColumnType;
use super::is_text_column;
use super::records::{is_blank, line_at, line_of, offset_of};
use crate::table::read::DataFile;
use crate::text::shorten;

/// A number as a spreadsheet shows it, with separators, a currency or a percent sign.
static FORMATTED_NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^[-−+(]?[$€£¥]?\s?\d[\d.,'’\s]*\s?[%$€£¥)]?$").expect("the pattern is valid")
});
static TOTALS_LABEL: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?i)^(grand |sub)?(totals?|totale|sum|summe|gesamt|somme|suma|average|mean|合计|合計|итого)\s*:?$")
        .expect("the pattern is valid")
});

/// What has been seen of a column that is read as text, although it might hold numbers.
#[derive(Default)]
struct TextColumn {
    num_filled: usize,
    /// How many cells are numbers, whether plain or formatted.
    num_numeric: usize,
    /// The first cell that is no plain number, with the offset of its record.
    first_text: Option<(String, u64)>,
}

/// A column of fractions with more values than this holds measurements, and not labels.
const MAX_LABELS: usize = 1000;

/// How the fractions in a column of numbers are spelt.
#[derive(Default)]
struct Spellings {
    by_value: HashMap<u64, String>,
    /// Two spellings of one number, such as `3.1` and `3.10`.
    clash: Option<[String; 2]>,
}

impl Spellings {
    fn add(&mut self, cell: &str) {
        if self.by_value.len() <= MAX_LABELS
            && let Some(value) = cell.parse::<f64>().ok().filter(|value| value.fract() != 0.0)
        {
            let first = self.by_value.entry(value.to_bits()).or_insert_with(|| cell.to_owned());
            if first != cell {
                self.clash.get_or_insert_with(|| [first.clone(), cell.to_owned()]);
            }
        }
    }
}

pub struct DoubtFinder {
    /// There is an entry for each column, which is `None` unless the column holds numbers.
    spellings: Vec<Option<Spellings>>,
    /// There is an entry for each column, which is `None` unless the column is in doubt.
    columns: Vec<Option<TextColumn>>,
    first_record: Option<StringRecord>,
    last_record: Option<StringRecord>,
}

impl DoubtFinder {
    pub fn new(types: &[ColumnType], may_be_numeric: impl Iterator<Item = bool>) -> Self {
        let spellings = types
            .iter()
            .map(|&kind| (kind == ColumnType::Number).then(Spellings::default))
            .collect();
        let columns = may_be_numeric.map(|may_be| may_be.then(TextColumn::default)).collect();
        Self { spellings, columns, first_record: None, last_record: None }
    }

    pub fn add(&mut self, record: StringRecord) {
        for (spellings, cell) in self.spellings.iter_mut().zip(&record) {
            spellings.iter_mut().for_each(|spellings| spellings.add(cell.trim()));
        }
        for (column, cell) in self.columns.iter_mut().zip(&record) {
            let Some(column) = column.as_mut().filter(|_| !is_blank(cell)) else { continue };
            let is_plain = ColumnType::Empty.widen(cell) == ColumnType::Number;
            column.num_filled += 1;
            column.num_numeric += usize::from(is_plain || FORMATTED_NUMBER.is_match(cell.trim()));
            if !is_plain && column.first_text.is_none() {
                column.first_text = Some((shorten(cell.trim(), 30), offset_of(&record)));
            }
        }
        *(if self.first_record.is_none() {
            &mut self.first_record
        } else {
            &mut self.last_record
        }) = Some(record);
    }

    pub fn notes(self, file: DataFile, names: &[String], is_header_given: bool) -> Vec<String> {
        let mut notes = vec![];
        if let Some(first) = &self.first_record
            && !is_header_given
            && !names.iter().any(|name| is_text_column(name))
            && first.iter().any(|cell| is_text_column(cell.trim()))
        {
            let line = line_of(file, first);
            notes.push(format!("line {line} looks like the header, and is read as a row; if a title is above it, set `header_row: {line}`"));
        }
        if let Some(last) = &self.last_record
            && last
                .iter()
                .find(|cell| !is_blank(cell))
                .is_some_and(|label| TOTALS_LABEL.is_match(label.trim()))
        {
            notes.push(format!(
                "line {} looks like totals, and is read as a row; remove it if it is",
                line_of(file, last)
            ));
        }
        for (name, spellings) in names.iter().zip(self.spellings) {
            if let Some(Spellings { by_value, clash: Some([a, b]) }) = spellings
                && by_value.len() <= MAX_LABELS
            {
                notes.push(format!("in `{name}`, {a} and {b} are read as one number; if they differ, list the column in `text_columns`"));
            }
        }
        for (name, column) in names.iter().zip(self.columns) {
            if let Some(TextColumn { num_filled, num_numeric, first_text: Some((cell, offset)) }) =
                column
                && 2 * num_numeric > num_filled
            {
                notes.push(format!(
                    "`{name}` is read as text, because line {} has `{cell}`; correct such cells to get numbers, \
                     or list the column in `text_columns`",
                    line_at(file, offset)
                ));
            }
        }
        notes
    }
}
