//! The log of a stage that is still running, which another process may read.

use std::io::Write;

use anyhow::Result;
use serde_json::Value;

use super::job::Job;
use crate::engine::Engine;
use crate::engine::outcome::StageOutcome;
use crate::engine::tensorboard::EventWriter;
use crate::table::Row;

const FILE_NAME: &str = ".log.jsonl";

/// Takes a log's rows as they come, for `tunegraph show` and for TensorBoard.
pub struct LiveLog {
    file: fs_err::File,
    events: Option<EventWriter>,
}

impl Job<'_> {
    pub fn live_log(&self) -> Result<LiveLog> {
        let target = self.options.tensorboard.as_ref().zip(self.partial);
        let events =
            target.map(|(root, partial)| EventWriter::create(root, self.stage.name, partial.key()));
        Ok(LiveLog {
            file: fs_err::File::create(self.scratch.join(FILE_NAME))?,
            events: events.transpose()?,
        })
    }
}

impl LiveLog {
    /// These files are no part of the result, so a failure to write them does not stop training.
    pub fn append(&mut self, row: &Row) {
        let _ = self.file.write_all(format!("{}\n", Value::from(row.clone())).as_bytes());
        self.events.take_if(|events| events.write_row(row).is_err());
    }
}

impl Engine<'_> {
    /// Returns the log so far, which may be empty, if some process is running the stage now.
    pub fn live_log(&self, outcome: &StageOutcome) -> Option<Vec<Row>> {
        let path = self.store.scratch_in_use(outcome.key?)?.join(FILE_NAME);
        let text = std::fs::read_to_string(path).unwrap_or_default();
        Some(text.lines().map_while(|line| serde_json::from_str(line).ok()).collect())
    }
}
