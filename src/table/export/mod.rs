//! Writes a table in formats that other tools read, with one file for each format.

mod csv;
mod jsonl;
mod parquet;

pub use self::csv::write_csv;
pub use self::jsonl::write_jsonl;
pub use self::parquet::write_parquet;
