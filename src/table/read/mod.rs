//! Reading users' data files.

mod cells;
mod delimited;
mod file;
mod json;
mod parquet;
mod records;

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::file::File;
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
    /// What the columns will be called, which may decide their type.
    pub rename: Option<&'a BTreeMap<String, String>>,
}

pub type Sink<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

pub fn read(file: File, format: Format, options: Options, sink: Sink) -> Result<()> {
    match format {
        Format::Jsonl | Format::Json => json::read(file, options.field, sink),
        Format::Csv => delimited::read(file, b',', options, sink),
        Format::Tsv => delimited::read(file, b'\t', options, sink),
        Format::Parquet if file.is_gzip => {
            bail!("Parquet is compressed already; unpack it with gunzip")
        }
        Format::Parquet => parquet::read(file.path, sink),
    }
}

#[cfg(test)]
mod tests;
