//! Parquet, with its lists and structs as JSON's.

use std::path::Path;

use anyhow::{Context, Result};
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::Sink;

pub fn read(path: &Path, sink: Sink) -> Result<()> {
    let file = SerializedFileReader::new(fs_err::File::open(path)?.into_file())
        .context("it is not a whole Parquet file")?;
    for (index, row) in file.get_row_iter(None)?.enumerate() {
        let row = row.with_context(|| format!("row {}", index + 1))?;
        sink(
            row.get_column_iter()
                .map(|(name, field)| (name.clone(), field.to_json_value()))
                .collect(),
        )?;
    }
    Ok(())
}
