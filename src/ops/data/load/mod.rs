//! `data.load` reads a table from local files, a URL or the Hugging Face Hub.

mod location;

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexSet;

use self::location::{
    HubAddress, check_source, is_url, matching_files, matching_hub_files, read_dataset_card,
};
use crate::engine::{Source, SourceResolver};
use crate::ops::prelude::*;
use crate::services::http::without_secrets;
use crate::services::hub::Subset;
use crate::table::TableWriter;
use crate::table::read::{self, CopiedRows, DataFile, FileFormat, ReadOptions};
use crate::text::suggest;

/// The name of a compressed source ends with this. See `DataLoad::source_name`.
const GZIP_SUFFIX: &str = " gzip";

/// Operators read these columns by name.
const STANDARD_COLUMNS: [&str; 20] = [
    "prompt",
    "completion",
    "messages",
    "text",
    "question",
    "answer",
    "type",
    "score",
    "confidence",
    "nums",
    "target",
    "title",
    "url",
    "chosen",
    "rejected",
    "system",
    "instruction",
    "input",
    "output",
    "conversations",
];

/// Reads a table from JSON Lines, JSON, CSV, TSV, Parquet or an Excel workbook.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataLoad {
    /// A file, a glob, a URL, or `hf://datasets/OWNER/NAME[@REVISION][/FILES]`. Without it, the input
    /// `fallback` is read.
    #[schemars(extend("x-execution-only" = true))]
    source: Option<String>,
    /// For a data set on the hub: its subset, which `datasets` calls a configuration. It may be left
    /// out if the data set has a default one.
    #[schemars(extend("x-execution-only" = true))]
    subset: Option<String>,
    /// For a data set on the hub: its split, such as `train`. It may be left out if there is only one.
    #[schemars(extend("x-execution-only" = true))]
    split: Option<String>,
    /// The file format. By default, each file's extension decides.
    #[schemars(extend("x-execution-only" = true))]
    format: Option<FileFormat>,
    /// Whether the files are compressed with gzip. Defaults to true for names that end in `.gz`.
    #[schemars(extend("x-execution-only" = true))]
    gzip: Option<bool>,
    /// Whether to keep column names such as `Question` or `ANSWER` as they are. By default, the
    /// names of tunegraph's standard columns are lowercased.
    keep_case: bool,
    /// A map from old column names to new ones.
    rename: BTreeMap<String, String>,
    /// For JSON: the key that holds the rows.
    field: Option<String>,
    /// For a workbook: the name of the sheet. Defaults to the first.
    sheet: Option<String>,
    /// For CSV and TSV: the character between cells.
    separator: Option<char>,
    /// For CSV, TSV and workbooks: the row that names the columns, counted from 1.
    #[schemars(range(min = 1))]
    header_row: Option<usize>,
    /// For CSV, TSV and workbooks: the columns to read as text even if they look like numbers.
    text_columns: Vec<String>,
    /// For CSV and TSV: whether double quotes are ordinary text, instead of enclosing cells.
    literal_quotes: bool,
}

impl Operator for DataLoad {
    fn spec() -> OperatorSpec {
        let spec =
            OperatorSpec::new("data.load", [TABLE.optional("fallback")], [TABLE.output("data")]);
        OperatorSpec { version: 2, ..spec }
    }

    fn check(&self, checker: &mut ParamChecker) {
        let new_names: BTreeSet<&String> = self.rename.values().collect();
        if new_names.len() < self.rename.len() {
            let hint = "give each column a different name";
            checker.fail("rename", "two columns are given the same new name", hint);
        }
        match self.source.as_deref() {
            Some(source) => {
                check_source(checker, source);
                self.check_subset_and_split(checker, source);
            }
            None if checker.input_count("fallback") == 0 => checker.fail(
                "source",
                "`source` is missing",
                "add `source:` with a file, a glob or a URL",
            ),
            None => {}
        }
    }

    fn sources(&self, resolver: &SourceResolver) -> Result<Vec<Source>> {
        let Some(source) = self.source.as_deref() else { return Ok(vec![]) };
        if is_url(source) {
            let name = self.source_name(0, &without_secrets(source))?;
            Ok(vec![resolver.url(name, source)?])
        } else if let Some(address) = HubAddress::parse(source) {
            self.hub_sources(resolver, &address)
        } else {
            self.local_sources(resolver, source)
        }
    }

    fn is_parallel(&self, sources: &[Source]) -> bool {
        let is_json = |source| format_of(source).is_ok_and(|format| format == FileFormat::Json);
        self.field.is_none() && sources.iter().any(is_json)
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let mut writer = job.table_writer("data")?;
        // The input's columns are collected only if there is a `rename` to check against them.
        let mut input_columns = IndexSet::new();
        let mut last_row_is_nested = false;
        let mut notes = RowNotes::default();
        let has_copied = self.read_rows(job, &mut writer, |mut row| {
            last_row_is_nested = !row.contains_key("messages")
                && (row.values().all(Value::is_array)
                    || row.values().any(|value| value.is_object() || value[1].is_object()));
            if !self.rename.is_empty() {
                input_columns.extend(row.keys().cloned());
                let num_columns = row.len();
                row = self.rename_columns(row);
                notes.add_if(
                    row.len() < num_columns,
                    "`rename` replaced a column that had the new name",
                );
            }
            self.lowercase_columns(row)
        })?;
        if !has_copied {
            self.check_renamed_columns_exist(&input_columns)?;
        }
        job.note_rows(notes);

        let num_rows = writer.finish()?;
        if num_rows == 0 {
            job.note("there are no rows");
        } else if num_rows == 1 && last_row_is_nested && self.field.is_none() {
            job.note(
                "this is one row; if the rows are inside it, set `field`, or save them from pandas \
                 with orient=\"records\"",
            );
        }
        job.record_metric("rows", num_rows as f64);
        Ok(())
    }
}

impl DataLoad {
    /// Reports a `subset` or a `split` that would be ignored, because `source` already names files.
    fn check_subset_and_split(&self, checker: &mut ParamChecker, source: &str) {
        if HubAddress::parse(source).is_some_and(|address| address.files.is_none()) {
            return;
        }
        for (name, value) in [("subset", &self.subset), ("split", &self.split)] {
            if value.is_some() {
                checker.fail(
                    name,
                    format!("`{name}` is only for a whole data set on the hub"),
                    "remove it, or write `source` as hf://datasets/OWNER/NAME",
                );
            }
        }
    }

    fn local_sources(&self, resolver: &SourceResolver, source: &str) -> Result<Vec<Source>> {
        let paths = matching_files(source, |text| resolver.path("source", text))?;
        let mut sources = vec![];
        for (index, path) in paths.iter().enumerate() {
            sources.push(resolver.file(self.source_name(index, &path.to_string_lossy())?, path)?);
        }
        Ok(sources)
    }

    fn hub_sources(&self, resolver: &SourceResolver, address: &HubAddress) -> Result<Vec<Source>> {
        let snapshot = resolver.snapshot(&address.repo, &address.revision)?;
        let files = match &address.files {
            Some(pattern) => matching_hub_files(&snapshot, pattern)?,
            None => {
                let card = read_dataset_card(resolver, &snapshot)?;
                Subset::from_readme(&card, self.subset.as_deref())
                    .and_then(|subset| snapshot.split_files(&subset, self.split.as_deref()))
                    .with_context(|| format!("the data set `{}`", snapshot.repo.id))?
            }
        };
        let mut sources = vec![];
        for (index, file) in files.into_iter().enumerate() {
            sources.push(resolver.hub_file(self.source_name(index, file)?, &snapshot, file)?);
        }
        Ok(sources)
    }

    /// Returns the name that a file has in the cache key, such as `0 csv gzip`. It holds the file's
    /// position and how it is read, but not its path, so that moving a file does not change the key.
    fn source_name(&self, index: usize, path: &str) -> Result<String> {
        let ends_in_gz = path.to_lowercase().ends_with(".gz");
        let uncompressed_path = if ends_in_gz { &path[..path.len() - ".gz".len()] } else { path };
        let format = match self.format {
            Some(format) => format,
            None => FileFormat::from_file_name(uncompressed_path)?,
        };
        let compression = if self.gzip.unwrap_or(ends_in_gz) { GZIP_SUFFIX } else { "" };
        Ok(format!("{index} {}{compression}", format.reader_name()))
    }

    /// Writes each row of the sources, or of `fallback` if there are none, as `prepare` changes it.
    /// Returns whether any rows took the faster way through `prepare_plain_row` instead.
    fn read_rows(
        &self,
        job: &Job,
        writer: &mut TableWriter,
        mut prepare: impl FnMut(Row) -> Row,
    ) -> Result<bool> {
        if job.sources.is_empty() {
            job.table("fallback")?.rows()?.try_for_each(|row| writer.write(&prepare(row?)))?;
            return Ok(false);
        }
        let mut has_copied = false;
        let options = ReadOptions {
            separator: self.separator,
            header_row: self.header_row,
            text_columns: &self.text_columns,
            literal_quotes: self.literal_quotes,
            field: self.field.as_deref(),
            sheet: self.sheet.as_deref(),
            rename: Some(&self.rename),
        };
        let mut formats = vec![];
        for (source, number) in job.sources.iter().zip(1..) {
            let format = format_of(source)?;
            let is_gzip = source.name.ends_with(GZIP_SUFFIX);
            let file = DataFile { path: &job.locate(source)?, is_gzip };
            let copied = if format == FileFormat::Json && self.field.is_none() {
                read::copy_plain_lines(file, writer, |row| self.prepare_plain_row(row))
                    .with_context(|| source.label())?
            } else {
                CopiedRows::default()
            };
            has_copied |= copied.count > 0;
            formats.push(format);
            if copied.is_whole_file {
                continue;
            }
            // The reader starts again from the top, so that it counts lines rightly.
            let mut rows_read = 0;
            let notes = read::read_rows(file, format, options, &mut |row| {
                rows_read += 1;
                if rows_read > copied.count { writer.write(&prepare(row)) } else { Ok(()) }
            })
            .with_context(|| source.label())?;
            // A note is stored with the result, so it names a file by its position and not by its path.
            let prefix =
                if job.sources.len() > 1 { format!("file {number}: ") } else { String::new() };
            notes.iter().for_each(|note| job.note(format!("{prefix}{note}")));
        }
        let has_any = |wanted: &[FileFormat]| wanted.iter().any(|format| formats.contains(format));
        let has_csv = has_any(&[FileFormat::Csv, FileFormat::Tsv]);
        let has_xlsx = has_any(&[FileFormat::Xlsx]);
        let is_given_and_is_used = [
            (self.separator.is_some() || self.literal_quotes, has_csv),
            (self.header_row.is_some() || !self.text_columns.is_empty(), has_csv || has_xlsx),
            (self.field.is_some(), has_any(&[FileFormat::Json])),
            (self.sheet.is_some(), has_xlsx),
        ];
        if is_given_and_is_used.contains(&(true, false)) {
            job.note(
                "some parameters have no effect, as they are for another format than the file's",
            );
        }
        Ok(has_copied)
    }

    /// Renames a row's columns. Returns `None` if it lacks one to rename, or if one would be replaced.
    fn prepare_plain_row(&self, mut row: Row) -> Option<Row> {
        let num_columns = row.len();
        if !self.rename.keys().all(|old| row.contains_key(old)) {
            return None;
        }
        if !self.rename.is_empty() {
            row = self.rename_columns(row);
        }
        (row.len() == num_columns).then(|| self.lowercase_columns(row))
    }

    /// Applies `rename`. A column whose name is taken over by a renamed column is dropped.
    fn rename_columns(&self, row: Row) -> Row {
        let is_taken_over = |name: &String| {
            self.rename.iter().any(|(old, new)| new == name && row.contains_key(old))
        };
        let new_name = |name: &String| match self.rename.get(name) {
            Some(new) => Some(new.clone()),
            None if is_taken_over(name) => None,
            None => Some(name.clone()),
        };
        let names: Vec<Option<String>> = row.keys().map(new_name).collect();
        names
            .into_iter()
            .zip(row.into_values())
            .filter_map(|(name, value)| Some((name?, value)))
            .collect()
    }

    /// Fails if `rename` names a column that no row had. An empty table passes.
    fn check_renamed_columns_exist(&self, columns: &IndexSet<String>) -> Result<()> {
        for old in self.rename.keys() {
            ensure!(
                columns.is_empty() || columns.contains(old),
                "there is no column `{old}` to rename; {}",
                suggest(old, columns)
            );
        }
        Ok(())
    }

    /// Turns names such as `Question` into those of the standard columns, unless `keep_case` is set.
    fn lowercase_columns(&self, row: Row) -> Row {
        if self.keep_case || row.keys().all(|name| self.standard_name(&row, name).is_none()) {
            return row;
        }
        let names: Vec<String> = row
            .keys()
            .map(|name| self.standard_name(&row, name).unwrap_or(name).to_owned())
            .collect();
        names.into_iter().zip(row.into_values()).collect()
    }

    /// Returns the standard name that differs from `name` only in case or surrounding spaces. Returns
    /// `None` if another column of `row` would get the same name, or if `rename` asked for `name`.
    fn standard_name(&self, row: &Row, name: &str) -> Option<&'static str> {
        let trimmed = name.trim();
        let standard =
            STANDARD_COLUMNS.into_iter().find(|standard| trimmed.eq_ignore_ascii_case(standard));
        let standard = standard.filter(|&standard| name != standard)?;
        let spellings = row.keys().filter(|other| other.trim().eq_ignore_ascii_case(standard));
        let is_unique = spellings.count() == 1;
        let is_requested = self.rename.values().any(|new| new == name);
        (is_unique && !is_requested).then_some(standard)
    }
}

/// Undoes `DataLoad::source_name`: `0 csv gzip` becomes `0.csv`, whose extension is the format.
fn format_of(source: &Source) -> Result<FileFormat> {
    FileFormat::from_file_name(&source.name.trim_end_matches(GZIP_SUFFIX).replace(' ', "."))
}
