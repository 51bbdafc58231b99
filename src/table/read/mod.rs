//! Reading users' data files.

mod cells;
mod delimited;
mod json;
mod parquet;
mod records;

use std::path::Path;

use anyhow::{Context, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Row;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Jsonl,
    Json,
    Csv,
    Tsv,
    Parquet,
}

impl Format {
    pub fn of(name: &str) -> Result<Self> {
        let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
        let format = extension.and_then(|extension| match extension.as_str() {
            "jsonl" | "ndjson" => Some(Self::Jsonl),
            "json" => Some(Self::Json),
            "csv" => Some(Self::Csv),
            "tsv" | "tab" => Some(Self::Tsv),
            "parquet" | "pq" => Some(Self::Parquet),
            _ => None,
        });
        format.with_context(|| {
            format!(
                "the name {name} does not say its format; \
             set `format` to jsonl, json, csv, tsv or parquet"
            )
        })
    }

    /// Formats with the same reader have the same name here.
    pub fn reader(self) -> &'static str {
        match self {
            Self::Jsonl | Self::Json => "json",
            Self::Csv => "csv",
            Self::Tsv => "tsv",
            Self::Parquet => "parquet",
        }
    }
}

/// What the user has said about a file, where the rules would get it wrong.
#[derive(Clone, Copy, Default)]
pub struct Options<'a> {
    pub separator: Option<char>,
    /// Counted from 1.
    pub header_row: Option<usize>,
    pub text_columns: &'a [String],
    /// Whether a double quote is a character like any other.
    pub literal_quotes: bool,
    /// The key of a JSON object under which the rows are.
    pub field: Option<&'a str>,
}

pub type Sink<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

pub fn read(path: &Path, format: Format, options: Options, sink: Sink) -> Result<()> {
    match format {
        Format::Jsonl | Format::Json => json::read(path, options.field, sink),
        Format::Csv => delimited::read(path, b',', options, sink),
        Format::Tsv => delimited::read(path, b'\t', options, sink),
        Format::Parquet => parquet::read(path, sink),
    }
}

#[cfg(test)]
mod tests;
