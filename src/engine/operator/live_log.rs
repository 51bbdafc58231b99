//! The log of a stage that is still running, which another process may read.

use std::io::Write;

use super::job::Job;
use crate::engine::Engine;
use crate::engine::outcome::StageOutcome;
use crate::table::Row;

const FILE_NAME: &str = ".log.jsonl";

impl Job<'_> {
    /// Adds a row to the log that `tunegraph show` prints while the stage runs. It is no part of the
    /// result, so a failure to write is ignored.
    pub fn append_to_live_log(&self, row: &Row) {
        let file =
            std::fs::File::options().create(true).append(true).open(self.scratch.join(FILE_NAME));
        let _ = file.and_then(|mut file| {
            file.write_all(format!("{}\n", serde_json::to_string(row)?).as_bytes())
        });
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
