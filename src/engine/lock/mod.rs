//! The lock file: what a pipeline read and what it gave. These types are its format.

mod sources;
mod verdict;
mod write;

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

pub use self::verdict::{Agreement, Verdict};
use crate::pipeline::diagnostic::Span;
use crate::pipeline::layers::read_text;
use crate::pipeline::yaml;
use crate::store::remote::Address;
use crate::store::{Hash, Metrics, Outputs};

const VERSION: u64 = 1;
pub const HEADING: &str = "# Written by `tunegraph lock`, for `tunegraph run --locked`.";

#[derive(Serialize, Deserialize)]
pub struct Lock {
    version: u64,
    pub tunegraph: String,
    /// The kind of CPU that it was locked on.
    pub cpu: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<String>,
    /// The files that the pipeline extends, nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<Parent>,
    pub stages: IndexMap<String, LockedStage>,
}

#[derive(Serialize, Deserialize)]
pub struct Parent {
    #[serde(flatten)]
    pub whence: Whence,
    /// Of its text.
    pub hash: Hash,
}

#[derive(Serialize, Deserialize)]
pub struct LockedStage {
    op: String,
    /// `None` if it had no result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Hash>,
    /// How the stage names its sources. They are `sources` only as long as this stays the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<Hash>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<LockedSource>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    outputs: Outputs,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    metrics: Metrics,
}

#[derive(Serialize, Deserialize)]
pub struct LockedSource {
    #[serde(flatten)]
    pub whence: Whence,
    part: String,
    pub hash: Hash,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Whence {
    Hub {
        /// As in the hub's URLs: `OWNER/NAME`, or `datasets/OWNER/NAME`.
        hub: String,
        commit: String,
        file: String,
        /// Its name in the hub's cache.
        blob: String,
    },
    /// From the pipeline's folder.
    File {
        file: PathBuf,
    },
    /// Only the name of a file that lay outside the project.
    Outside {
        outside: String,
    },
    Url {
        url: String,
    },
}

impl Whence {
    pub fn is_local(&self) -> bool {
        matches!(self, Self::File { .. } | Self::Outside { .. })
    }
}

impl std::fmt::Display for Whence {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Hub { hub, file, .. } => write!(out, "{hub}/{file}"),
            Self::File { file } => file.display().fmt(out),
            Self::Outside { outside: name } | Self::Url { url: name } => name.fmt(out),
        }
    }
}

/// What a cache remembers of a run with `--locked`.
#[derive(Default, Serialize, Deserialize)]
pub struct Adoption {
    pub remote: Option<Address>,
    /// The lock's local files that this machine did not have. No other file may go missing unnoticed.
    pub lacked: Vec<Hash>,
}

/// A lock as a command uses it.
pub struct Locked {
    pub lock: Lock,
    pub path: PathBuf,
    /// Whether it binds. Otherwise it only stands in for sources that are not on this machine.
    is_binding: bool,
    pub adoption: Adoption,
    by_key: HashMap<Hash, usize>,
}

impl Lock {
    pub fn beside(pipeline: &Path) -> PathBuf {
        pipeline.with_extension("lock")
    }

    pub fn read(path: &Path) -> Result<Self> {
        let (name, mend) = (path.display(), "restore it, or write it anew with `tunegraph lock`");
        let text = read_text(path)?;
        if let Some(line) = text.lines().position(|line| line.starts_with("<<<<<<<")) {
            bail!(
                "{name}:{} has a merge conflict; keep one side, or write it anew with `tunegraph lock`",
                line + 1
            );
        }
        let value = yaml::parse(&text).map_err(|mistake| {
            let line = if let Span::Position(line, _) = mistake.span { line } else { 1 };
            anyhow!("{name}:{line}: {}; {mend}", mistake.message)
        })?;
        let version = value["version"].as_u64().unwrap_or(VERSION);
        ensure!(
            version <= VERSION,
            "{name} is of lock format {version}, and this release reads {VERSION}; upgrade tunegraph"
        );
        serde_json::from_value(value)
            .map_err(|error| anyhow!("{name} is not a whole lock file: {error}; {mend}"))
    }

    /// Each source and parent file, with its hash.
    pub fn files(&self) -> impl Iterator<Item = (&Whence, Hash)> {
        let sources = self
            .stages
            .values()
            .flat_map(|stage| &stage.sources)
            .map(|source| (&source.whence, source.hash));
        sources.chain(self.parents.iter().map(|parent| (&parent.whence, parent.hash)))
    }

    pub fn text(&self) -> Result<String> {
        Ok(format!("{HEADING}\n{}", serde_yaml::to_string(self)?))
    }
}

impl Locked {
    pub fn new(lock: Lock, path: PathBuf, is_binding: bool, adoption: Adoption) -> Self {
        let by_key = lock
            .stages
            .values()
            .enumerate()
            .filter_map(|(index, stage)| Some((stage.key?, index)))
            .collect();
        Self { lock, path, is_binding, adoption, by_key }
    }

    pub fn is_binding(&self) -> bool {
        self.is_binding
    }

    pub fn has_sources(&self, stage: &str, location: Hash) -> bool {
        let stage = self.lock.stages.get(stage).filter(|stage| stage.location == Some(location));
        stage.is_some_and(|stage| {
            stage.sources.iter().any(|source| self.may_stand_in(source.hash))
                || !stage.sources.iter().any(|source| source.whence.is_local())
        })
    }

    pub fn may_stand_in(&self, file: Hash) -> bool {
        self.is_binding || self.adoption.lacked.contains(&file)
    }

    /// Where a file of the lock would be on this machine.
    pub fn place_of(&self, file: &Path) -> PathBuf {
        self.path.with_file_name("").join(file)
    }

    /// What a result with this key must be, if the lock binds.
    pub(super) fn outputs(&self, key: Hash) -> Option<&Outputs> {
        Some(&self.lock.stages[*self.by_key.get(&key).filter(|_| self.is_binding)?].outputs)
    }
}
