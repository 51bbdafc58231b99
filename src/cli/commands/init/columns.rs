//! Reads a user's data file, and guesses which columns are a model's input and which its output.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value;

use crate::table::read::{DataFile, FileFormat, ReadOptions, read_rows};
use crate::table::{Row, cell};

/// The usual names of an input column and of an output column, the most telling first.
const INPUT_NAMES: &[&str] = &[
    "prompt",
    "question",
    "problem",
    "instruction",
    "query",
    "input",
    "text",
    "sentence",
    "source",
];
const OUTPUT_NAMES: &[&str] = &[
    "completion",
    "answer",
    "solution",
    "output",
    "response",
    "chosen",
    "label_text",
    "label",
    "category",
    "class",
    "intent",
    "target",
    "summary",
];
/// Names that a template cannot use for a column.
const JINJA_WORDS: &[&str] =
    &["and", "or", "not", "in", "is", "if", "else", "true", "false", "none", "self", "loop"];
/// A column with more distinct values than this is not taken for a label.
const MAX_LABELS: usize = 1000;

/// What was seen of one column in the whole file.
#[derive(Default)]
pub struct ColumnSummary {
    /// The name by which a template reads it, which is its own name if that is a plain word.
    pub variable: String,
    pub filled_rows: usize,
    pub max_chars: usize,
    pub has_line_breaks: bool,
    /// The first value that is not null or empty.
    pub example: Value,
    total_chars: usize,
    /// Its distinct short values, until there are too many for a label.
    labels: HashSet<String>,
}

/// The columns of a data file.
pub struct FileSummary {
    pub rows: usize,
    pub columns: IndexMap<String, ColumnSummary>,
}

impl ColumnSummary {
    fn add(&mut self, value: &Value) {
        if value.is_null() || value == "" {
            return;
        }
        let text = cell::display(value);
        let chars = text.chars().count();
        self.filled_rows += 1;
        self.total_chars += chars;
        self.max_chars = self.max_chars.max(chars);
        self.has_line_breaks |= text.contains('\n') || !value.is_string() && text.contains("\\n");
        if self.example.is_null() {
            self.example = value.clone();
        }
        if self.labels.len() <= MAX_LABELS {
            self.labels.insert(crate::text::shorten(&text, 100));
        }
    }

    /// Whether its few, short values repeat as the labels of a classifier do.
    pub fn is_label(&self) -> bool {
        (2..=MAX_LABELS.min(self.filled_rows / 5)).contains(&self.labels.len())
            && self.max_chars <= 100
    }

    /// Whether it holds lists of maps with the key `key`, as a conversation does.
    pub fn is_list_with(&self, key: &str) -> bool {
        self.example[0].get(key).is_some()
    }
}

impl FileSummary {
    pub fn read(path: &Path) -> Result<Self> {
        let name = path.to_string_lossy().to_lowercase();
        let format = FileFormat::from_file_name(name.trim_end_matches(".gz"))?;
        let mut summary = Self { rows: 0, columns: IndexMap::new() };
        let mut add_row = |row: Row| {
            summary.rows += 1;
            for (name, value) in row {
                summary.columns.entry(name).or_default().add(&value);
            }
            Ok(())
        };
        let file = DataFile { path, is_gzip: name.ends_with(".gz") };
        read_rows(file, format, ReadOptions::default(), &mut add_row)
            .with_context(|| path.display().to_string())?;
        summary.columns.retain(|_, column| column.filled_rows > 0);
        ensure!(!summary.columns.is_empty(), "{} has no rows", path.display());
        summary.name_variables();
        Ok(summary)
    }

    /// Gives each column a name that a template can read, and that `data.load` will leave as it is.
    fn name_variables(&mut self) {
        let mut taken: HashSet<String> = self.columns.keys().cloned().collect();
        for (name, column) in &mut self.columns {
            let mut variable =
                name.trim().to_lowercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
            if !variable.starts_with(|c: char| c.is_ascii_alphabetic())
                || JINJA_WORDS.contains(&&*variable)
            {
                variable.insert_str(0, "column_");
            }
            while variable != *name && !taken.insert(variable.clone()) {
                variable.push('_');
            }
            column.variable = variable;
        }
    }

    pub fn column(&self, variable: &str) -> Option<&ColumnSummary> {
        self.columns.values().find(|column| column.variable == variable)
    }

    /// Whether the rows are conversations with tools.
    pub fn has_tools(&self) -> bool {
        self.column("tools").is_some() && self.conversation().is_some()
    }

    /// Returns the column of conversations, in OpenAI's form or in ShareGPT's.
    pub fn conversation(&self) -> Option<&ColumnSummary> {
        let with_key = |name, key| self.column(name).filter(|column| column.is_list_with(key));
        with_key("messages", "role").or(with_key("conversations", "from"))
    }

    /// Returns the column with a usual name for an input, or else the one with the most text.
    pub fn input(&self) -> Option<&ColumnSummary> {
        let named = INPUT_NAMES.iter().find_map(|name| self.column(name));
        let others = self.candidates().filter(|column| !OUTPUT_NAMES.contains(&&*column.variable));
        named.or(others.max_by_key(|column| column.total_chars)).or(self.candidates().next())
    }

    /// Returns the column with a usual name for an output, or else the last one besides `input`.
    /// With `prefer_label`, a column whose values look like labels comes first.
    pub fn output(&self, input: &ColumnSummary, prefer_label: bool) -> Option<&ColumnSummary> {
        let named = OUTPUT_NAMES.iter().filter_map(|name| self.column(name));
        let ranked =
            named.chain(self.candidates().rev()).filter(|column| column.variable != input.variable);
        let ranked: Vec<_> = ranked.collect();
        ranked.iter().find(|column| prefer_label && column.is_label()).or(ranked.first()).copied()
    }

    /// Returns the columns that are not just a row's number or id.
    fn candidates(&self) -> impl DoubleEndedIterator<Item = &ColumnSummary> {
        self.columns.values().filter(|column| {
            let name = column.variable.as_str();
            !["id", "idx", "index", "column_", "unnamed__0"].contains(&name)
                && !name.ends_with("_id")
        })
    }

    /// Returns what `data.load` must rename, so that templates can read the `used` columns.
    pub fn renames(&self, used: &[&ColumnSummary]) -> BTreeMap<&str, &str> {
        let is_used =
            |column: &ColumnSummary| used.iter().any(|other| other.variable == column.variable);
        let renamed = self
            .columns
            .iter()
            .filter(|(name, column)| is_used(column) && **name != column.variable);
        renamed.map(|(name, column)| (name.as_str(), column.variable.as_str())).collect()
    }
}
