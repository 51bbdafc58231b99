//! The format of lock files. Every later release must be able to read what these types write.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};

use crate::engine::source::PortableOrigin;
use crate::pipeline::diagnostic::Span;
use crate::pipeline::layers::read_text;
use crate::pipeline::yaml;
use crate::store::{Hash, Metrics, OutputHashes};

pub const FORMAT_VERSION: u64 = 1;
/// The first line of every lock file.
pub const LOCK_FILE_HEADER: &str = "# Written by `tunegraph lock`, for `tunegraph run --locked`.";

/// The contents of a lock file. They include no secret, and no path that is special to one machine.
#[derive(Serialize, Deserialize)]
pub struct LockFile {
    pub(super) version: u64,
    /// The release of tunegraph that wrote the file.
    pub tunegraph: String,
    /// The kind of CPU that the file was written on.
    pub cpu: String,
    /// The `--set` arguments that the pipeline was locked with.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub set: Vec<String>,
    /// The files that the pipeline extends, nearest first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parents: Vec<LockedParent>,
    /// The stages, by their full names.
    pub stages: IndexMap<String, LockedStage>,
}

/// A file that the pipeline extends.
#[derive(Serialize, Deserialize)]
pub struct LockedParent {
    #[serde(flatten)]
    pub origin: PortableOrigin,
    /// The hash of the file's text.
    pub hash: Hash,
}

/// What one stage read, and what it produced.
#[derive(Serialize, Deserialize)]
pub struct LockedStage {
    pub(super) op: String,
    /// The stage's key, or `None` if the stage had no result.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<Hash>,
    /// The stage's `RegisteredOperator::location_hash`. `sources` applies only while that stays the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub location: Option<Hash>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<LockedSource>,
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub(super) outputs: OutputHashes,
    /// The stage's `reproducible_metrics`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub(super) metrics: Metrics,
}

/// A file that a stage read from outside the pipeline.
#[derive(Serialize, Deserialize)]
pub struct LockedSource {
    #[serde(flatten)]
    pub origin: PortableOrigin,
    /// The file's role in the stage, which is `Source::name`.
    pub(super) part: String,
    pub hash: Hash,
}

impl LockFile {
    /// Returns the path of a pipeline's lock file.
    pub fn path_for(pipeline: &Path) -> PathBuf {
        pipeline.with_extension("lock")
    }

    pub fn read(path: &Path) -> Result<Self> {
        const FIX: &str = "restore it, or write it anew with `tunegraph lock`";
        let name = path.display();
        let text = read_text(path)?;
        if let Some(line) = text.lines().position(|line| line.starts_with("<<<<<<<")) {
            bail!(
                "{name}:{} has a merge conflict; keep one side, or write it anew with `tunegraph lock`",
                line + 1
            );
        }
        let value = yaml::parse(&text).map_err(|diagnostic| {
            let line = if let Span::Position(line, _) = diagnostic.span { line } else { 1 };
            anyhow!("{name}:{line}: {}; {FIX}", diagnostic.message)
        })?;
        let version = value["version"].as_u64().unwrap_or(FORMAT_VERSION);
        ensure!(
            version <= FORMAT_VERSION,
            "{name} is of lock format {version}, and this release reads {FORMAT_VERSION}; upgrade tunegraph"
        );
        serde_json::from_value(value)
            .map_err(|error| anyhow!("{name} is not a whole lock file: {error}; {FIX}"))
    }

    /// Returns the text of the lock file.
    pub fn to_yaml(&self) -> Result<String> {
        Ok(format!("{LOCK_FILE_HEADER}\n{}", serde_yaml::to_string(self)?))
    }

    /// Returns the origin and the hash of every source, and then of every parent file.
    pub fn files(&self) -> impl Iterator<Item = (&PortableOrigin, Hash)> {
        let sources = self.sources().map(|source| (&source.origin, source.hash));
        sources.chain(self.parents.iter().map(|parent| (&parent.origin, parent.hash)))
    }

    /// Returns the sources of all stages.
    pub(super) fn sources(&self) -> impl Iterator<Item = &LockedSource> {
        self.stages.values().flat_map(|stage| &stage.sources)
    }
}

/// Returns the metrics that describe a result, without those that describe how one run went.
pub fn reproducible_metrics(metrics: &Metrics) -> Metrics {
    metrics
        .iter()
        .filter(|(name, _)| !name.ends_with("_per_second") && *name != "requests")
        .map(|(name, value)| (name.clone(), *value))
        .collect()
}
