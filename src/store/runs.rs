//! The record of each run: JSON Lines that grow as stages end, so that a killed run leaves one too.
//! These types are the stored format.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::path::PathBuf;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{FORMAT, Hash, Metrics, Store};

#[derive(Serialize, Deserialize)]
pub struct Start {
    /// From the folder that holds the cache, if it is inside that.
    pub pipeline: String,
    /// In UTC, as RFC 3339.
    pub started: String,
    /// The arguments that choose what runs.
    pub targets: Vec<String>,
    pub set: Vec<String>,
    pub force: Vec<String>,
    pub device: String,
    /// Of tunegraph.
    pub version: String,
    /// Of the git repository that holds the pipeline.
    pub commit: Option<String>,
}

/// One stage, resolved, and what became of it.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub name: String,
    pub op: String,
    /// Of the operator.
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
    pub outputs: IndexMap<String, Hash>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Line<S, E> {
    Start(S),
    Stage(E),
    End { seconds: f64 },
}

#[derive(Serialize)]
pub struct Run {
    pub number: usize,
    #[serde(flatten)]
    pub start: Start,
    /// `None` if it was cut short, or is still going.
    pub seconds: Option<f64>,
    pub stages: Vec<Entry>,
}

/// A record that is being written. A run goes on without one, so its first error is kept for the end.
pub struct Journal(Result<(usize, fs_err::File)>);

impl Journal {
    pub fn add(&mut self, entry: &Entry) {
        self.write(&Line::Stage(entry));
    }

    /// Returns the run's number.
    pub fn end(mut self, seconds: f64) -> Result<usize> {
        self.write(&Line::End { seconds });
        Ok(self.0?.0)
    }

    fn write(&mut self, line: &Line<&Start, &Entry>) {
        let Ok((_, file)) = &mut self.0 else { return };
        let text = serde_json::to_string(line).map_err(io::Error::from);
        if let Err(error) = text.and_then(|text| file.write_all((text + "\n").as_bytes())) {
            self.0 = Err(error.into());
        }
    }
}

impl Store {
    pub fn begin_run(&self, start: &Start) -> Journal {
        let mut journal = Journal(self.create_run());
        journal.write(&Line::Start(start));
        journal
    }

    fn create_run(&self) -> Result<(usize, fs_err::File)> {
        self.create_ignored(FORMAT)?;
        let mut number = self.run_numbers().last().map_or(1, |last| last.saturating_add(1));
        self.create_parent(&self.run_path(number))?;
        loop {
            match fs_err::File::create_new(self.run_path(number)) {
                Err(error)
                    if error.kind() == io::ErrorKind::AlreadyExists && number < usize::MAX =>
                {
                    number += 1
                }
                file => return Ok((number, file?)),
            }
        }
    }

    /// In rising order.
    pub fn run_numbers(&self) -> Vec<usize> {
        let entries =
            std::fs::read_dir(self.root.join(FORMAT).join("runs")).into_iter().flatten().flatten();
        let mut numbers =
            Vec::from_iter(entries.filter_map(|entry| {
                entry.file_name().to_str()?.strip_suffix(".jsonl")?.parse().ok()
            }));
        numbers.sort_unstable();
        numbers
    }

    /// Every run that can be read, newest first.
    pub fn runs(&self) -> impl Iterator<Item = Run> {
        self.run_numbers().into_iter().rev().filter_map(|number| self.run(number).ok())
    }

    pub fn run(&self, number: usize) -> Result<Run> {
        let path = self.run_path(number);
        let (mut start, mut stages, mut seconds) = (None, IndexMap::new(), None);
        for line in BufReader::new(fs_err::File::open(&path)?).split(b'\n') {
            match serde_json::from_slice::<Line<Start, Entry>>(&line?) {
                Ok(Line::Start(own)) => start = Some(own),
                // A stage has a second line if what a remote had promised was then made here.
                Ok(Line::Stage(entry)) => drop(stages.insert(entry.name.clone(), entry)),
                Ok(Line::End { seconds: own }) => seconds = Some(own),
                // A kill or a full disk cut it short.
                Err(_) => {}
            }
        }
        let start = start.with_context(|| format!("{} is damaged", path.display()))?;
        Ok(Run { number, start, seconds, stages: stages.into_values().collect() })
    }

    fn run_path(&self, number: usize) -> PathBuf {
        self.root.join(FORMAT).join("runs").join(format!("{number}.jsonl"))
    }
}
