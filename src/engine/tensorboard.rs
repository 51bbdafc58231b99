//! Writes a training log as an event file for TensorBoard.
//!
//! The file is a series of TFRecords, each an `Event` in protocol buffers.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use anyhow::Result;

use super::{Engine, StageOutcome, StageStatus};
use crate::store::Hash;
use crate::table::Row;

// The numbers of the fields of `Event`, `Summary` and `Summary.Value`.
const WALL_TIME: u8 = 1;
const STEP: u8 = 2;
const FILE_VERSION: u8 = 3;
const SUMMARY: u8 = 5;
const SESSION_LOG: u8 = 7;
const SUMMARY_VALUE: u8 = 1;
const TAG: u8 = 1;
const SIMPLE_VALUE: u8 = 2;
/// A `SessionLog` with the status `START`. It makes TensorBoard discard the stage's earlier curves.
const SESSION_START: [u8; 2] = [1 << 3, 1];

// The wire types of protocol buffers.
const VARINT: u8 = 0;
const FIXED_64: u8 = 1;
const LENGTH_PREFIXED: u8 = 2;
const FIXED_32: u8 = 5;

pub struct EventWriter {
    file: fs_err::File,
    num_rows: u64,
}

impl EventWriter {
    /// Starts a file in the stage's own folder under `root`.
    pub fn create(root: &Path, stage: &str, key: Hash) -> Result<Self> {
        fs_err::create_dir_all(root.join(stage))?;
        // TensorBoard reads a folder's files in the order of their names.
        let now = UNIX_EPOCH.elapsed()?;
        let name = format!(
            "events.out.tfevents.{}.{:06}{}",
            now.as_secs(),
            now.subsec_micros(),
            name_suffix(key)
        );
        let mut writer =
            Self { file: fs_err::File::create(root.join(stage).join(name))?, num_rows: 0 };
        writer.write_event(0, FILE_VERSION, b"brain.Event:2")?;
        writer.write_event(0, SESSION_LOG, &SESSION_START)?;
        Ok(writer)
    }

    /// Writes each number in the log's next row.
    pub fn write_row(&mut self, row: &Row) -> Result<()> {
        self.num_rows += 1;
        let mut summary = vec![];
        for (name, value) in row.iter().filter(|(name, _)| *name != "step") {
            let Some(number) = value.as_f64() else { continue };
            let mut entry = message_field(TAG, name.as_bytes());
            entry.push(SIMPLE_VALUE << 3 | FIXED_32);
            entry.extend((number as f32).to_le_bytes());
            summary.extend(message_field(SUMMARY_VALUE, &entry));
        }
        self.write_event(self.num_rows, SUMMARY, &summary)
    }

    fn write_event(&mut self, step: u64, field: u8, content: &[u8]) -> Result<()> {
        let mut event = vec![WALL_TIME << 3 | FIXED_64];
        event.extend(UNIX_EPOCH.elapsed()?.as_secs_f64().to_le_bytes());
        event.push(STEP << 3 | VARINT);
        event.extend(varint(step));
        event.extend(message_field(field, content));
        let length = (event.len() as u64).to_le_bytes();
        Ok(self.file.write_all(
            &[&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat(),
        )?)
    }
}

impl Engine<'_> {
    /// Writes the curves of a training stage that did not run in this process, unless they are the
    /// newest in its folder.
    pub fn write_stored_curves(&self, outcome: &StageOutcome) -> Result<()> {
        let was_written_live = outcome.status == StageStatus::Ran && outcome.jobs.is_empty();
        let log = outcome.record.as_ref().and_then(|record| record.outputs.get("log"));
        let (Some(root), Some(key), Some(log), false) =
            (&self.options.tensorboard, outcome.key, log, was_written_live)
        else {
            return Ok(());
        };
        let files = std::fs::read_dir(root.join(&outcome.name)).into_iter().flatten().flatten();
        let newest: Option<PathBuf> = files.map(|file| file.path()).max();
        if newest.is_some_and(|path| path.to_string_lossy().ends_with(&name_suffix(key))) {
            return Ok(());
        }
        let rows = self.table(&outcome.name, log)?.rows()?;
        let mut writer = EventWriter::create(root, &outcome.name, key)?;
        rows.into_iter().try_for_each(|row| writer.write_row(&row?))
    }
}

fn name_suffix(key: Hash) -> String {
    format!(".tunegraph.{}", &key.to_string()[..12])
}

fn message_field(field: u8, content: &[u8]) -> Vec<u8> {
    [&[field << 3 | LENGTH_PREFIXED][..], &varint(content.len() as u64), content].concat()
}

fn varint(mut value: u64) -> Vec<u8> {
    let mut bytes = vec![];
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
    bytes
}

/// Returns TFRecord's checksum of `bytes`.
fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
}
