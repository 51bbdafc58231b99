//! Reads Parquet files. Their lists and structs become JSON arrays and objects.

use anyhow::{Context, Result, ensure};
use parquet::file::reader::{FileReader, SerializedFileReader};

use crate::table::read::{DataFile, RowSink};

pub fn read(file: DataFile, sink: RowSink) -> Result<()> {
    ensure!(!file.is_gzip, "Parquet is compressed already; unpack it with gunzip");
    let reader = SerializedFileReader::new(fs_err::File::open(file.path)?.into_file())
        .context("it is not a whole Parquet file")?;
    for (index, row) in reader.get_row_iter(None)?.enumerate() {
        let row = row.with_context(|| format!("row {}", index + 1))?;
        let columns = row.get_column_iter();
        sink(columns.map(|(name, field)| (name.clone(), field.to_json_value())).collect())?;
    }
    Ok(())
}
