//! Reads a table's rows in any order, while holding only an offset for each.

use std::io::{BufRead, BufReader};

use anyhow::Result;

use super::{Row, Table};

pub struct IndexedTable {
    file: fs_err::File,
    /// The offset at which each row starts, and then the length of the file.
    offsets: Vec<u64>,
}

impl IndexedTable {
    pub fn open(table: &Table) -> Result<Self> {
        let mut reader = BufReader::new(fs_err::File::open(&table.path)?);
        let mut offsets = vec![0];
        let mut offset = 0;
        while let length @ 1.. = reader.skip_until(b'\n')? {
            offset += length as u64;
            offsets.push(offset);
        }
        Ok(Self { file: reader.into_inner(), offsets })
    }

    pub fn count(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Reads the row at `index`, which must be less than `count`.
    pub fn row(&self, index: usize) -> Result<Row> {
        let start = self.offsets[index];
        let mut line = vec![0; (self.offsets[index + 1] - start) as usize];
        crate::platform::read_exact_at(self.file.file(), &mut line, start)?;
        Ok(serde_json::from_slice(&line)?)
    }
}
