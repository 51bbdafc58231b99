//! A stage's sources as the lock has them, and refusing those that have drifted from it.

use anyhow::{Context, Result, bail, ensure};

use super::{Locked, LockedSource, Whence};
use crate::engine::sources::{Fetch, NotFetched, Origin};
use crate::engine::{Engine, Source, SourceResolver};
use crate::pipeline::layers::Layers;
use crate::services::http::without_secrets;
use crate::services::hub::{Repo, Snapshot};
use crate::store::Hash;

impl Locked {
    pub(in crate::engine) fn sources(&self, finder: &SourceResolver) -> Result<Vec<Source>> {
        let step = finder.step;
        let own = self.lock.stages.get(&step.name).map_or(&[][..], |stage| &stage.sources);
        let applies = !own.is_empty()
            && self.has_sources(&step.name, step.definition.location(&step.parameters));
        let as_locked =
            || own.iter().map(|source| self.revive(source, finder)).collect::<Result<Vec<_>>>();
        // What the lock knows needs no download to be known.
        let asks = !applies || (finder.fetch == Fetch::Afresh && !self.is_binding);
        let fetch = if asks { finder.fetch } else { Fetch::Never };
        let found = step.operator.sources(&SourceResolver {
            fetch,
            supply: finder.supply.clone(),
            ..*finder
        });
        if !self.is_binding {
            return if asks { found } else { found.or_else(|_| as_locked()) };
        }
        if applies {
            let files =
                found.iter().flatten().filter(|source| matches!(source.origin, Origin::File(..)));
            files.clone().try_for_each(|source| self.vouch(source, own.iter()))?;
            if let Some(extra) = files.clone().nth(own.len()) {
                bail!(self.drift(&extra.label()));
            }
            let is_locked = |found: &&Vec<Source>| {
                found
                    .iter()
                    .map(|one| (&one.name, one.hash))
                    .eq(own.iter().map(|one| (&one.part, one.hash)))
            };
            return found.as_ref().ok().filter(is_locked).cloned().map_or_else(as_locked, Ok);
        }
        let (found, all) = (found?, self.lock.stages.values().flat_map(|stage| &stage.sources));
        found.iter().try_for_each(|source| self.vouch(source, all.clone()))?;
        Ok(found)
    }

    /// Fails if a file that the pipeline extends has drifted.
    pub fn check_parents(&self, layers: &Layers) -> Result<()> {
        for parent in layers.parents().iter().filter(|_| self.is_binding) {
            let hash = Hash::of_bytes(parent.text.as_bytes());
            ensure!(
                self.lock.parents.iter().any(|locked| locked.hash == hash),
                self.drift(&parent.path.display().to_string())
            );
        }
        Ok(())
    }

    fn vouch<'a>(
        &self,
        source: &Source,
        mut locked: impl Iterator<Item = &'a LockedSource>,
    ) -> Result<()> {
        ensure!(locked.any(|locked| locked.hash == source.hash), self.drift(&source.label()));
        Ok(())
    }

    fn drift(&self, source: &str) -> String {
        let lock = self.path.display();
        format!(
            "{source} is not what {lock} pins; restore it, leave out --locked, or run and lock again"
        )
    }

    fn revive(
        &self,
        LockedSource { whence, part, hash }: &LockedSource,
        finder: &SourceResolver,
    ) -> Result<Source> {
        let origin = match whence {
            Whence::File { file } if self.place_of(file).is_file() => {
                let source = finder.file(part.clone(), &self.place_of(file))?;
                ensure!(source.hash == *hash, self.drift(&source.label()));
                return Ok(source);
            }
            Whence::File { .. } | Whence::Outside { .. } => Origin::Absent(whence.clone()),
            // The pipeline's own, which may have a key in it.
            Whence::Url { url } => {
                let mut given = finder
                    .step
                    .definition
                    .unkeyed(&finder.step.parameters)
                    .filter_map(|(_, value)| value.as_str());
                Origin::Url(
                    given
                        .find(|given| without_secrets(given) == *url)
                        .with_context(|| self.drift(url))?
                        .to_owned(),
                )
            }
            Whence::Hub { hub, commit, file, blob } => {
                let dataset = hub.strip_prefix("datasets/").filter(|id| id.contains('/'));
                let repo =
                    Repo { is_dataset: dataset.is_some(), id: dataset.unwrap_or(hub).to_owned() };
                ensure!(Repo::is_id(&repo.id), self.drift(hub));
                let files = [(file.clone(), blob.clone())].into();
                Origin::Hub(Snapshot { repo, commit: commit.clone(), files }, file.clone())
            }
        };
        Ok(Source { name: part.clone(), hash: *hash, origin })
    }
}

impl Engine<'_> {
    /// Every drift that can be seen with no download, so that a run can be refused before it starts.
    pub fn drifts(&self, targets: &[usize]) -> Vec<String> {
        if !self.workflow.locked.as_ref().is_some_and(Locked::is_binding) {
            return vec![];
        }
        let order = self.workflow.graph.order(targets.iter().copied());
        let errors = order.into_iter().filter_map(|index| self.sources(index, Fetch::Never).err());
        let drifts =
            errors.filter(|error| !error.is::<NotFetched>()).map(|error| format!("{error:#}"));
        Vec::from_iter(indexmap::IndexSet::<String>::from_iter(drifts))
    }

    /// The parent files and sources that the lock stands in for.
    pub fn lacked(&self) -> Vec<Hash> {
        let sources = (0..self.workflow.stages.len())
            .flat_map(|index| self.sources(index, Fetch::Never).unwrap_or_default());
        let parents =
            self.workflow.pipeline.layers.parents().iter().filter(|parent| !parent.path.exists());
        let absent = sources
            .filter(|source| matches!(source.origin, Origin::Absent(_)))
            .map(|source| source.hash);
        absent.chain(parents.map(|parent| Hash::of_bytes(parent.text.as_bytes()))).collect()
    }
}
