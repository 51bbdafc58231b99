//! Writes the file of a stored table.

use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::thread::JoinHandle;

use anyhow::{Result, anyhow};

use super::{BUFFER_BYTES, Row};

/// After this many bytes, another thread starts to sync the file. The store then has little left to
/// wait for when it syncs the whole.
const SYNC_BYTES: usize = 32 << 20;

/// Writes a table's file one row at a time. Call `finish` at the end, or a failed write may go unseen.
pub struct TableWriter {
    file: BufWriter<fs_err::File>,
    rows: usize,
    unsynced_bytes: usize,
    syncing: Option<JoinHandle<io::Result<()>>>,
}

impl TableWriter {
    pub fn create(path: &Path) -> Result<Self> {
        let file = BufWriter::with_capacity(BUFFER_BYTES, fs_err::File::create(path)?);
        Ok(Self { file, rows: 0, unsynced_bytes: 0, syncing: None })
    }

    pub fn write(&mut self, row: &Row) -> Result<()> {
        serde_json::to_writer(&mut self.file, row)?;
        self.rows += 1;
        Ok(self.file.write_all(b"\n")?)
    }

    /// Writes this many `rows`, which are already lines of a stored table.
    pub fn write_lines(&mut self, lines: &[u8], rows: usize) -> Result<()> {
        self.file.write_all(lines)?;
        self.rows += rows;
        self.unsynced_bytes += lines.len();
        if self.unsynced_bytes >= SYNC_BYTES
            && self.syncing.as_ref().is_none_or(JoinHandle::is_finished)
        {
            self.wait_for_sync()?;
            let file = self.file.get_ref().try_clone()?;
            self.syncing = Some(std::thread::Builder::new().spawn(move || file.sync_data())?);
            self.unsynced_bytes = 0;
        }
        Ok(())
    }

    /// Flushes the file, and returns the number of rows.
    pub fn finish(mut self) -> Result<usize> {
        self.file.flush()?;
        self.wait_for_sync()?;
        Ok(self.rows)
    }

    fn wait_for_sync(&mut self) -> Result<()> {
        let Some(syncing) = self.syncing.take() else { return Ok(()) };
        Ok(syncing.join().map_err(|_| anyhow!("the table could not be synced"))??)
    }
}
