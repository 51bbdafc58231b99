//! The file formats that can be read, with one file or folder for each.
//!
//! To add a format, write a module with a `read` function, add a variant to `FileFormat`, and list it
//! in the three functions below.

mod csv;
mod json;
mod parquet;
mod xlsx;

use anyhow::{Result, bail};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DataFile, ReadOptions, RowSink};

/// The format of a data file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum FileFormat {
    Jsonl,
    Json,
    Csv,
    Tsv,
    Parquet,
    Xlsx,
}

impl FileFormat {
    /// Returns the format that the extension of a file's name stands for.
    pub fn from_file_name(name: &str) -> Result<Self> {
        let extension = name.rsplit_once('.').map(|(_, extension)| extension.to_lowercase());
        match extension.as_deref() {
            Some("jsonl" | "ndjson") => Ok(Self::Jsonl),
            Some("json") => Ok(Self::Json),
            Some("csv") => Ok(Self::Csv),
            Some("tsv" | "tab") => Ok(Self::Tsv),
            Some("parquet" | "pq") => Ok(Self::Parquet),
            Some("xlsx" | "xlsm") => Ok(Self::Xlsx),
            _ => bail!(
                "the name {name} does not say its format; \
                 set `format` to jsonl, json, csv, tsv, parquet or xlsx"
            ),
        }
    }

    /// Returns the name that stands for this format in cache keys. Formats that are read alike share
    /// a name, which must also be one of their extensions.
    pub fn reader_name(self) -> &'static str {
        match self {
            Self::Jsonl | Self::Json => "json",
            Self::Csv => "csv",
            Self::Tsv => "tsv",
            Self::Parquet => "parquet",
            Self::Xlsx => "xlsx",
        }
    }
}

/// Passes each row of `file` to `sink`, in order. Returns notes on what it changed or doubts.
pub fn read_rows(
    file: DataFile,
    format: FileFormat,
    options: ReadOptions,
    sink: RowSink,
) -> Result<Vec<String>> {
    match format {
        FileFormat::Jsonl | FileFormat::Json => json::read(file, options.field, sink),
        FileFormat::Csv => csv::read(file, b',', options, sink),
        FileFormat::Tsv => csv::read(file, b'\t', options, sink),
        FileFormat::Parquet => parquet::read(file, sink),
        FileFormat::Xlsx => xlsx::read(file, options, sink),
    }
}
