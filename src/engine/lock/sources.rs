//! Resolves a stage's sources with the help of the lock file, and refuses those that have drifted.
//! A source has drifted if its bytes are no longer those that the lock records.

use anyhow::{Context, Result, bail, ensure};
use indexmap::IndexSet;

use super::active::ActiveLock;
use super::format::LockedSource;
use crate::engine::Engine;
use crate::engine::source::{
    FetchPolicy, NotDownloaded, Origin, PortableOrigin, Source, SourceResolver,
};
use crate::engine::workflow::ResolvedStage;
use crate::pipeline::layers::FileLayers;
use crate::services::http::without_secrets;
use crate::services::hub::{HubRepo, HubSnapshot};
use crate::store::Hash;

impl ActiveLock {
    /// Returns a stage's sources, in place of `Operator::sources`.
    pub(in crate::engine) fn stage_sources(
        &self,
        stage: &ResolvedStage,
        resolver: &SourceResolver,
    ) -> Result<Vec<Source>> {
        let locked = self.file.stages.get(&stage.name).map_or(&[][..], |stage| &stage.sources);
        let is_covered = !locked.is_empty() && self.has_sources(&stage.name, stage.location_hash());
        let is_refreshed = resolver.fetch == FetchPolicy::Refresh && !self.is_binding();
        if !is_covered || is_refreshed {
            let found = stage.operator.sources(resolver)?;
            if self.is_binding() {
                // The stage is new or names its sources differently, so any locked file will do.
                for source in &found {
                    self.ensure_locked(source, self.file.sources())?;
                }
            }
            return Ok(found);
        }

        // The lock has the hashes, so nothing needs to be downloaded to compute the key.
        let no_downloads = SourceResolver { fetch: FetchPolicy::Never, ..*resolver };
        if let Ok(found) = stage.operator.sources(&no_downloads) {
            // A program's argument that names a missing file is no error, and is just not found.
            let lacks_program_files =
                found.len() < locked.len() && !stage.operator.commands().is_empty();
            if !self.is_binding() && !lacks_program_files {
                return Ok(found);
            }
            self.check_local_files(&found, locked)?;
            let found_ids = found.iter().map(|source| (&source.name, source.hash));
            if found_ids.eq(locked.iter().map(|source| (&source.part, source.hash))) {
                return Ok(found);
            }
        }
        locked.iter().map(|source| self.source_from_lock(source, stage, resolver)).collect()
    }

    /// Fails if the lock is binding, and a file that the pipeline extends has drifted.
    pub fn check_parents(&self, layers: &FileLayers) -> Result<()> {
        if !self.is_binding() {
            return Ok(());
        }
        for parent in layers.parents() {
            let hash = Hash::of_bytes(parent.text.as_bytes());
            ensure!(
                self.file.parents.iter().any(|locked| locked.hash == hash),
                self.drift_message(&parent.path.display().to_string())
            );
        }
        Ok(())
    }

    /// Fails if a local file has drifted, or if there are more of them than the lock lists.
    fn check_local_files(&self, found: &[Source], locked: &[LockedSource]) -> Result<()> {
        let files: Vec<&Source> = found.iter().filter(|source| source.is_local_file()).collect();
        for file in &files {
            self.ensure_locked(file, locked.iter())?;
        }
        if let Some(extra) = files.get(locked.len()) {
            bail!(self.drift_message(&extra.label()));
        }
        Ok(())
    }

    /// Fails unless one of `locked` has the same bytes as `source`.
    fn ensure_locked<'a>(
        &self,
        source: &Source,
        mut locked: impl Iterator<Item = &'a LockedSource>,
    ) -> Result<()> {
        let is_locked = locked.any(|locked| locked.hash == source.hash);
        ensure!(is_locked, self.drift_message(&source.label()));
        Ok(())
    }

    fn drift_message(&self, source: &str) -> String {
        let lock = self.path.display();
        format!(
            "{source} is not what {lock} pins; restore it, leave out --locked, or run and lock again"
        )
    }

    /// Turns an entry of the lock file back into a source, without downloading it.
    fn source_from_lock(
        &self,
        locked: &LockedSource,
        stage: &ResolvedStage,
        resolver: &SourceResolver,
    ) -> Result<Source> {
        let origin = match &locked.origin {
            PortableOrigin::File { file } if self.local_path(file).is_file() => {
                let source = resolver.file(locked.part.clone(), &self.local_path(file))?;
                ensure!(source.hash == locked.hash, self.drift_message(&source.label()));
                return Ok(source);
            }
            PortableOrigin::File { .. } | PortableOrigin::Outside { .. } => {
                Origin::Absent(locked.origin.clone())
            }
            PortableOrigin::Url { url } => {
                // The lock's URL has had its secrets removed, so the one in the pipeline is used.
                let full_url = stage
                    .definition
                    .execution_only_parameters(&stage.parameters)
                    .filter_map(|(_, value)| value.as_str())
                    .find(|given| without_secrets(given) == *url)
                    .with_context(|| self.drift_message(url))?;
                Origin::Url(full_url.to_owned())
            }
            PortableOrigin::Hub { hub, commit, file, blob } => {
                let dataset = hub.strip_prefix("datasets/").filter(|id| id.contains('/'));
                let repo = HubRepo {
                    is_dataset: dataset.is_some(),
                    id: dataset.unwrap_or(hub).to_owned(),
                };
                ensure!(HubRepo::is_valid_id(&repo.id), self.drift_message(hub));
                let files = [(file.clone(), blob.clone())].into();
                Origin::Hub(HubSnapshot { repo, commit: commit.clone(), files }, file.clone())
            }
        };
        Ok(Source { name: locked.part.clone(), hash: locked.hash, origin })
    }
}

impl Engine<'_> {
    /// Returns a message for each drift that can be seen without a download, so that a run with
    /// `--locked` can be refused before it starts.
    pub fn drift_messages(&self, targets: &[usize]) -> Vec<String> {
        if self.workflow.binding_lock().is_none() {
            return vec![];
        }
        let order = self.workflow.graph.topological_order(targets.iter().copied());
        let messages: IndexSet<String> = order
            .into_iter()
            .filter_map(|index| self.stage_sources(index, FetchPolicy::Never).err())
            .filter(|error| !error.is::<NotDownloaded>())
            .map(|error| format!("{error:#}"))
            .collect();
        messages.into_iter().collect()
    }

    /// Returns the hashes of the sources and parent files that are not on this machine, and for
    /// which the lock stands in.
    pub fn absent_locked_files(&self) -> Vec<Hash> {
        let sources = (0..self.workflow.stages.len())
            .flat_map(|index| self.stage_sources(index, FetchPolicy::Never).unwrap_or_default())
            .filter(Source::is_absent)
            .map(|source| source.hash);
        let parents = self.workflow.pipeline.layers.parents().iter();
        let parents = parents
            .filter(|parent| !parent.path.exists())
            .map(|parent| Hash::of_bytes(parent.text.as_bytes()));
        sources.chain(parents).collect()
    }
}
