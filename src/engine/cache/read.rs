//! Gives commands access to stored results and their sources, and fetches what is not here yet.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::engine::Engine;
use crate::engine::operator::{InputRecords, Job, ROWS_FILE};
use crate::engine::source::Source;
use crate::store::{Artifact, Hash};
use crate::table::Table;
use crate::text::with_article;

impl Engine<'_> {
    /// Opens an artifact as a table, which messages will call `name`.
    pub fn table(&self, name: &str, artifact: &Artifact) -> Result<Table> {
        let rows = artifact.files.get(ROWS_FILE).with_context(|| {
            format!("`{name}` is {}, not a table", with_article(&artifact.kind))
        })?;
        Ok(Table { name: name.to_owned(), path: self.remote_cache.require_blob(name, rows.hash)? })
    }

    /// Returns the path at which each file of a stage's artifact can be read. The stage must have
    /// been planned, since that is how the files of its base model become known.
    pub fn files(&self, index: usize, artifact: &Artifact) -> Result<BTreeMap<String, PathBuf>> {
        self.source_resolver(index, self.default_fetch_policy()).locate_artifact(artifact)
    }

    /// Returns the source that has this hash, among those of the stages that were planned or run.
    pub fn source_by_hash(&self, hash: Hash) -> Option<Source> {
        self.known_sources.get(hash)
    }

    /// Returns the hash and the path of each source of a stage that is not on the hub.
    pub fn non_hub_sources(&self, index: usize) -> Result<Vec<(Hash, PathBuf)>> {
        let fetch = self.default_fetch_policy();
        let resolver = self.source_resolver(index, fetch);
        self.stage_sources(index, fetch)?
            .iter()
            .filter(|source| !source.is_on_hub())
            .map(|source| Ok((source.hash, resolver.locate(source)?)))
            .collect()
    }

    /// Calls `work` with a job that has the inputs of an up-to-date stage. Nothing that it writes is kept.
    pub fn with_job<T>(&self, index: usize, work: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
        let order = self.workflow.graph.topological_order([index]);
        let records = std::iter::zip(order, self.plan(&[index]))
            .filter_map(|(upstream, outcome)| Some((upstream, outcome.record?)))
            .collect();
        let inputs = InputRecords(records);
        self.fetch_input_tables(&self.workflow.stages[index], &inputs)?;
        let scratch = tempfile::tempdir()?;
        work(&self.new_job(index, &inputs, &[], scratch.path()))
    }
}
