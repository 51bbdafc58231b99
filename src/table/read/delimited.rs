//! CSV and TSV, as spreadsheets and people save them.

use std::collections::HashSet;

use anyhow::{Result, bail, ensure};
use csv::StringRecord;

use super::cells::Kind;
use super::file::File;
use super::records::{filled, is_blank, line, records, start, stray_quote};
use super::{Options, Sink};
use crate::text::{shorten, suggest};

/// Columns that a model or a grader reads as text, in which `3.10` must not become `3.1`.
const TEXTS: [&str; 10] = [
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
/// The header is looked for in this many rows.
const HEADER_SEARCH: usize = 20;

pub fn read(file: File, usual: u8, options: Options, sink: Sink) -> Result<()> {
    let Some(layout) = Layout::find(file, usual, options)? else { return Ok(()) };
    if let Some(unknown) = options.text_columns.iter().find(|name| !layout.names.contains(name)) {
        bail!(
            "`text_columns` names `{unknown}`, which the header lacks; {}",
            suggest(unknown, &layout.names)
        );
    }
    if layout.quoting
        && let Some(place) = stray_quote(file, layout.separator)?
    {
        bail!(
            "line {} opens a quote that does not enclose a whole cell; close it, or set \
             `literal_quotes: true` if quotes are part of the text",
            line(file, place)
        );
    }
    let initial = |name| if options.text_columns.contains(name) { Kind::Text } else { Kind::Empty };
    let mut kinds: Vec<Kind> = layout.names.iter().map(initial).collect();
    for record in layout.body(file)? {
        kinds.iter_mut().zip(&record?).for_each(|(kind, cell)| *kind = kind.with(cell));
    }
    for (index, (name, kind)) in layout.names.iter().zip(&mut kinds).enumerate() {
        // pandas leaves its first column, the index, without a name.
        ensure!(
            index == 0 || !name.is_empty() || *kind == Kind::Empty || options.header_row.is_some(),
            "column {} has values but no name on line {}; name it, or set `header_row`",
            index + 1,
            line(file, layout.header_start)
        );
        let renamed = options.rename.and_then(|rename| rename.get(name)).unwrap_or(name);
        if *kind == Kind::Number && TEXTS.iter().any(|text| text.eq_ignore_ascii_case(renamed)) {
            *kind = Kind::Text;
        }
    }
    for record in layout.body(file)? {
        let record = record?;
        let columns = layout.names.iter().zip(&kinds).enumerate();
        // Spreadsheets leave columns with neither a name nor a value.
        let used = columns.filter(|(_, (name, kind))| !name.is_empty() || **kind != Kind::Empty);
        let cells = used.map(|(index, (name, kind))| {
            let name = if name.is_empty() { format!("column_{}", index + 1) } else { name.clone() };
            (name, kind.value(record.get(index).unwrap_or_default()))
        });
        sink(cells.collect())?;
    }
    Ok(())
}

struct Layout {
    separator: u8,
    /// Whether a space follows each separator, as it does in the header.
    is_spaced: bool,
    quoting: bool,
    header_start: u64,
    names: Vec<String>,
}

impl Layout {
    /// The header is the first row that is not a title: a lone cell above wider rows. The separator
    /// is the first of the usual one, semicolon, tab and comma that splits it.
    fn find(file: File, usual: u8, options: Options) -> Result<Option<Self>> {
        let separators = match options.separator {
            Some(separator) if separator.is_ascii() => vec![separator as u8],
            Some(separator) => bail!("`separator` is {separator}, and must be an ASCII character"),
            None => vec![usual, b';', b'\t', b','],
        };
        let quoting = !options.literal_quotes;
        let first_line = options.header_row.unwrap_or(1) as u64;
        let mut found: Option<(StringRecord, u8)> = None;
        let mut lone = None;
        for separator in separators {
            let from_header = records(file, separator, quoting)?.skip_while(|record| {
                record.as_ref().is_ok_and(|record| line(file, start(record)) < first_line)
            });
            let top = from_header.take(HEADER_SEARCH).collect::<Result<Vec<_>>>()?;
            lone = lone.or(top.first().map(|first| (first.clone(), separator)));
            let searched = if options.header_row.is_some() { 1 } else { HEADER_SEARCH };
            let Some(place) = top.iter().take(searched).position(|record| filled(record) > 1)
            else {
                continue;
            };
            // In a file of one column, a comma in the text does not make that row a header.
            let fits = |record: &&StringRecord| record.len() == top[place].len();
            let below = &top[place + 1..];
            let is_header = place == 0
                || (!is_name(
                    &top[0],
                    line(file, start(&top[0])) + 1 == line(file, start(&top[1])),
                ) && !below.is_empty()
                    && below.iter().filter(fits).count() * 10 >= below.len() * 9);
            if is_header
                && found.as_ref().is_none_or(|(earlier, _)| {
                    line(file, start(&top[place])) < line(file, start(earlier))
                })
            {
                found = Some((top[place].clone(), separator));
            }
        }
        let Some((header, separator)) = found.or(lone) else { return Ok(None) };
        let names: Vec<String> = header.iter().map(|name| name.trim().to_owned()).collect();
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|name| !name.is_empty() && !seen.insert(*name)) {
            bail!(
                "the header on line {} has `{name}` twice; rename one, or set `header_row`",
                line(file, start(&header))
            );
        }
        let is_spaced = header.len() > 1 && header.iter().skip(1).all(|name| name.starts_with(' '));
        Ok(Some(Self { separator, is_spaced, quoting, header_start: start(&header), names }))
    }

    fn body(&self, file: File) -> Result<impl Iterator<Item = Result<StringRecord>>> {
        let below = |record: &Result<StringRecord>| {
            !record.as_ref().is_ok_and(|record| start(record) <= self.header_start)
        };
        let width = self.names.len();
        let named = self.names.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        Ok(records(file, self.separator, self.quoting)?.filter(below).map(move |record| {
            let record = record?;
            ensure!(
                record.len() >= named && record.iter().skip(width).all(is_blank),
                "line {} has {} cells, but the header on line {} has {width}; give every row that \
                 many, with double quotes around text that holds `{}`, or set `separator` or \
                 `header_row`. Its first cell is: {}",
                line(file, start(&record)),
                record.len(),
                line(file, self.header_start),
                char::from(self.separator).escape_default(),
                shorten(&record[0], 40)
            );
            if !self.is_spaced {
                return Ok(record);
            }
            let cells = record.iter().enumerate();
            Ok(cells
                .map(|(index, cell)| cell.strip_prefix(' ').filter(|_| index > 0).unwrap_or(cell))
                .collect())
        }))
    }
}

/// One word, with no empty cells beside it and no gap below, heads a column and is no title.
fn is_name(record: &StringRecord, touches_next: bool) -> bool {
    touches_next && record.len() == 1 && !record[0].trim().contains(' ')
}
