//! Writes and reads the record of each run.
//!
//! A record is a JSON Lines file that grows as stages end, so that a killed run leaves one too.
//! These types are the stored format, so their field and variant names must not change.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::layout::{FORMAT_FOLDER, RUNS, list_folder};
use super::{Hash, Metrics, Store, create_parent};

/// The first line of a run's record, which says what was run and how.
#[derive(Serialize, Deserialize)]
pub struct RunHeader {
    /// The path of the pipeline file, as `Store::portable_path` gives it.
    pub pipeline: String,
    /// The start time in UTC, as RFC 3339.
    pub started: String,
    /// The stages that the command line named. It is empty if the whole pipeline was run.
    pub targets: Vec<String>,
    /// The `--set` arguments.
    pub set: Vec<String>,
    /// The `--force` arguments.
    pub force: Vec<String>,
    /// Whether `--locked` was given.
    #[serde(default)]
    pub locked: bool,
    pub device: String,
    /// The version of tunegraph.
    pub version: String,
    /// The commit of the git repository that holds the pipeline.
    pub commit: Option<String>,
}

/// The line for one stage in a run's record: its resolved configuration and its outcome.
#[derive(Serialize, Deserialize)]
pub struct RunStageEntry {
    pub name: String,
    pub op: String,
    /// The version of the operator.
    pub version: u32,
    pub with: Value,
    pub seed: Option<u64>,
    pub inputs: BTreeMap<String, Vec<String>>,
    pub sources: BTreeMap<String, Hash>,
    pub key: Option<Hash>,
    pub pinned: bool,
    pub status: String,
    pub reason: String,
    pub error: Option<String>,
    pub seconds: f64,
    pub metrics: Metrics,
    /// The content hash of each output. It is empty if the stage got no result.
    pub outputs: IndexMap<String, Hash>,
}

/// One line of a run's record. It is generic so that writing can borrow what reading must own.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RunRecordLine<H, E> {
    Start(H),
    Stage(E),
    End { seconds: f64 },
}

/// The record of one run, as it is read back.
#[derive(Serialize)]
pub struct RunRecord {
    pub number: usize,
    #[serde(flatten)]
    pub start: RunHeader,
    /// How long the run took, or `None` if it was killed or is still going.
    pub seconds: Option<f64>,
    pub stages: Vec<RunStageEntry>,
}

/// Appends to the record of a run in progress. A failure to write must not stop the run, so the
/// first error is kept, and `finish` returns it.
pub struct RunRecordWriter(Result<OpenRunFile>);

/// The newly created file of a run's record, and the number that the run got.
struct OpenRunFile {
    number: usize,
    file: fs_err::File,
}

impl RunRecordWriter {
    pub fn append(&mut self, entry: &RunStageEntry) {
        self.write_line(&RunRecordLine::Stage(entry));
    }

    /// Writes the last line, and returns the run's number.
    pub fn finish(mut self, seconds: f64) -> Result<usize> {
        self.write_line(&RunRecordLine::End { seconds });
        Ok(self.0?.number)
    }

    fn write_line(&mut self, line: &RunRecordLine<&RunHeader, &RunStageEntry>) {
        let Ok(OpenRunFile { file, .. }) = &mut self.0 else { return };
        let text = serde_json::to_string(line).map_err(io::Error::from);
        if let Err(error) = text.and_then(|text| file.write_all((text + "\n").as_bytes())) {
            self.0 = Err(error.into());
        }
    }
}

impl Store {
    /// Starts the record of a new run.
    pub fn begin_run(&self, header: &RunHeader) -> RunRecordWriter {
        let mut writer = RunRecordWriter(self.create_run_file());
        writer.write_line(&RunRecordLine::Start(header));
        writer
    }

    /// Creates the file with the next free number, which another process may be racing for.
    fn create_run_file(&self) -> Result<OpenRunFile> {
        self.create_gitignored(FORMAT_FOLDER)?;
        let mut number = self.run_numbers().last().map_or(1, |last| last.saturating_add(1));
        create_parent(&self.run_path(number))?;
        loop {
            match fs_err::File::create_new(self.run_path(number)) {
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists && number < usize::MAX =>
                {
                    number += 1
                }
                file => return Ok(OpenRunFile { number, file: file? }),
            }
        }
    }

    /// Returns the numbers of all recorded runs, in ascending order.
    pub fn run_numbers(&self) -> Vec<usize> {
        let mut numbers: Vec<usize> = list_folder(&self.folder(RUNS))
            .filter_map(|path| path.file_name()?.to_str()?.strip_suffix(".jsonl")?.parse().ok())
            .collect();
        numbers.sort_unstable();
        numbers
    }

    /// Returns every run whose record can be read, newest first.
    pub fn runs(&self) -> impl Iterator<Item = RunRecord> {
        self.run_numbers().into_iter().rev().filter_map(|number| self.read_run(number).ok())
    }

    /// Reads the record of one run.
    pub fn read_run(&self, number: usize) -> Result<RunRecord> {
        let path = self.run_path(number);
        let mut header = None;
        let mut stages = IndexMap::new();
        let mut total_seconds = None;
        for line in BufReader::new(fs_err::File::open(&path)?).split(b'\n') {
            match serde_json::from_slice::<RunRecordLine<RunHeader, RunStageEntry>>(&line?) {
                Ok(RunRecordLine::Start(start)) => header = Some(start),
                // A stage has a second line if its result was found on a remote, but then had to be
                // built locally after all. The later line wins.
                Ok(RunRecordLine::Stage(entry)) => {
                    stages.insert(entry.name.clone(), entry);
                }
                Ok(RunRecordLine::End { seconds }) => total_seconds = Some(seconds),
                // The line was cut short by a kill or by a full disk.
                Err(_) => {}
            }
        }
        let start = header.with_context(|| format!("{} is damaged", path.display()))?;
        Ok(RunRecord {
            number,
            start,
            seconds: total_seconds,
            stages: stages.into_values().collect(),
        })
    }

    fn run_path(&self, number: usize) -> PathBuf {
        self.folder(RUNS).join(format!("{number}.jsonl"))
    }
}
