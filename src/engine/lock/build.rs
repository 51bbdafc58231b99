//! Builds a lock file from a pipeline's results, leaving out secrets and the paths of this machine.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

use super::format::{
    FORMAT_VERSION, LockFile, LockedParent, LockedSource, LockedStage, reproducible_metrics,
};
use crate::engine::Engine;
use crate::engine::key::KeyInputs;
use crate::engine::operator::RegisteredOperator;
use crate::engine::outcome::StageOutcome;
use crate::engine::secrets::hide_secrets;
use crate::engine::source::{Origin, PortableOrigin, Source};
use crate::engine::workflow::{ResolvedStage, Workflow};
use crate::pipeline::overrides::Override;
use crate::store::{Hash, Metrics, OutputHashes};

/// The end of the error message for a `--set` that cannot be made portable.
const CANNOT_HOLD: &str = "which a lock file cannot hold; use a path inside the project, or write the value in the pipeline";

impl Engine<'_> {
    /// Builds the lock file from the `outcomes` of all stages. A file inside the folder `project` is
    /// recorded by its path from the pipeline, and any other file only by its name.
    pub fn lock(
        &self,
        outcomes: &[StageOutcome],
        project: &Path,
        cpu: String,
        registry: &'static [RegisteredOperator],
    ) -> Result<LockFile> {
        let Workflow { stages, pipeline, .. } = self.workflow;
        let mut sources = vec![];
        for (index, stage) in stages.iter().enumerate() {
            let found = self.stage_sources(index, self.default_fetch_policy());
            sources.push(found.with_context(|| format!("`{}` cannot be locked", stage.name))?);
        }
        let overrides: Vec<Override> = pipeline
            .overrides
            .iter()
            .map(|set| portable_override(set, stages, &sources))
            .collect::<Result<_>>()?;
        let portable = self.portable_workflow(&overrides, registry)?;

        let folders = ProjectFolders { project, pipeline: pipeline.path().with_file_name("") };
        let mut locked_stages: Vec<LockedStage> = std::iter::zip(&portable.stages, &sources)
            .map(|(stage, sources)| lock_stage_sources(stage, sources, &folders))
            .collect();
        for outcome in outcomes {
            let Some(index) = self.workflow.index_of(&outcome.name) else { continue };
            let Some(record) = &outcome.record else { continue };
            let locked = &mut locked_stages[index];
            locked.key = outcome.key;
            locked.outputs = record.output_hashes();
            locked.metrics = reproducible_metrics(&record.metrics);
        }
        Ok(LockFile {
            version: FORMAT_VERSION,
            tunegraph: env!("CARGO_PKG_VERSION").to_owned(),
            cpu,
            set: overrides.into_iter().map(|set| set.text).collect(),
            parents: self.lock_parents(&folders),
            stages: stages.iter().map(|stage| stage.name.clone()).zip(locked_stages).collect(),
        })
    }

    /// Builds the workflow that someone with only the lock's `overrides` would get. It is an error
    /// if that changes the name of a stage, or a parameter that is part of a key.
    fn portable_workflow(
        &self,
        overrides: &[Override],
        registry: &'static [RegisteredOperator],
    ) -> Result<Workflow> {
        let name_and_settings =
            |stage: &ResolvedStage| (stage.name.clone(), KeyInputs::settings_hash(stage));
        let is_equivalent = |portable: &Workflow| {
            let original = self.workflow.stages.iter().map(name_and_settings);
            portable.stages.iter().map(name_and_settings).eq(original)
        };
        let layers = self.workflow.pipeline.layers.clone();
        let portable = Workflow::new(layers, overrides, registry, &|_, _| true);
        portable.ok().filter(is_equivalent).with_context(|| {
            format!(
                "a path or a URL's query from --set is part of a stage's name or settings, {CANNOT_HOLD}"
            )
        })
    }

    fn lock_parents(&self, folders: &ProjectFolders) -> Vec<LockedParent> {
        let mut parents = vec![];
        for parent in self.workflow.pipeline.layers.parents() {
            let hash = Hash::of_bytes(parent.text.as_bytes());
            // A parent that is not on this machine keeps the origin that the old lock file gave it.
            let mut old_files = self.workflow.lock.iter().flat_map(|old| old.file.files());
            let origin = match old_files.find(|(_, old_hash)| *old_hash == hash) {
                Some((origin, _)) if !parent.path.exists() => origin.clone(),
                _ => folders.origin_of_file(&parent.path),
            };
            parents.push(LockedParent { origin, hash });
        }
        parents
    }
}

/// Returns the lock's entry for a stage, with its sources but without a result.
fn lock_stage_sources(
    stage: &ResolvedStage,
    sources: &[Source],
    folders: &ProjectFolders,
) -> LockedStage {
    let lock_source = |source: &Source| LockedSource {
        origin: folders.origin_of_source(source),
        part: source.name.clone(),
        hash: source.hash,
    };
    LockedStage {
        op: stage.definition.spec.name.to_owned(),
        key: None,
        location: (!sources.is_empty()).then(|| stage.location_hash()),
        sources: sources.iter().map(lock_source).collect(),
        outputs: OutputHashes::default(),
        metrics: Metrics::default(),
    }
}

/// Removes the secrets from a `--set`. If it names source files by a path of this machine, only the
/// last part of that path is kept. `sources` has the sources of each of `stages`.
fn portable_override(
    set: &Override,
    stages: &[ResolvedStage],
    sources: &[Vec<Source>],
) -> Result<Override> {
    let names_local_files = || {
        std::iter::zip(stages, sources).any(|(stage, sources)| {
            let mut parameters = stage.definition.execution_only_parameters(&stage.parameters);
            sources.iter().any(Source::is_local_file)
                && parameters.any(|(name, _)| stage.declaration.is_set_by(name, set))
        })
    };
    let mut value = set.value.clone();
    hide_secrets(&mut value);
    if may_lead_outside_project(&value) && names_local_files() {
        let path = value.as_str().with_context(|| {
            format!("--set {} lists paths of this machine, {CANNOT_HOLD}", set.path.join("."))
        })?;
        value = Value::from(format!("(locked)/{}", file_name(Path::new(path))));
    }
    Ok(set.with_value(value))
}

/// Returns whether any text in `value` is an absolute path, starts with `~`, or has a `..` in it.
fn may_lead_outside_project(value: &Value) -> bool {
    match value {
        Value::String(path) => {
            path.starts_with(['/', '~']) || path.split('/').any(|part| part == "..")
        }
        Value::Array(items) => items.iter().any(may_lead_outside_project),
        Value::Object(map) => map.values().any(may_lead_outside_project),
        _ => false,
    }
}

/// The two folders that decide how a lock file records a local path.
struct ProjectFolders<'a> {
    /// The project's root, as a canonical path.
    project: &'a Path,
    /// The pipeline's folder, which recorded paths are relative to.
    pipeline: PathBuf,
}

impl ProjectFolders<'_> {
    fn origin_of_source(&self, source: &Source) -> PortableOrigin {
        match &source.origin {
            Origin::File(path, _) => self.origin_of_file(path),
            Origin::Absent(origin) => origin.clone(),
            Origin::Url(_) => PortableOrigin::Url { url: source.label() },
            Origin::Hub(snapshot, file) => {
                let prefix = if snapshot.repo.is_dataset { "datasets/" } else { "" };
                PortableOrigin::Hub {
                    hub: format!("{prefix}{}", snapshot.repo.id),
                    commit: snapshot.commit.clone(),
                    file: file.clone(),
                    blob: snapshot.files.get(file).cloned().unwrap_or_default(),
                }
            }
        }
    }

    fn origin_of_file(&self, path: &Path) -> PortableOrigin {
        match self.relative_if_in_project(path).or_else(|| self.relative_as_written(path)) {
            Some(file) => PortableOrigin::File { file },
            None => PortableOrigin::Outside { outside: file_name(path) },
        }
    }

    /// Returns the path from the pipeline's folder to a file whose folder is inside the project. Only
    /// the folder is canonicalised, since the file itself may be a link into some other store.
    fn relative_if_in_project(&self, path: &Path) -> Option<PathBuf> {
        let canonical = |folder: &Path| folder.join(".").canonicalize().ok();
        let folder = canonical(&path.with_file_name(""))?;
        if !folder.starts_with(self.project) {
            return None;
        }
        let relative_folder = pathdiff::diff_paths(folder, canonical(&self.pipeline)?)?;
        Some(relative_folder.join(file_name(path)))
    }

    /// Returns the rest of a path that is written as being below the pipeline's folder, even if a
    /// link on the way leads out of the project.
    fn relative_as_written(&self, path: &Path) -> Option<PathBuf> {
        let rest = path.strip_prefix(&self.pipeline).ok()?;
        (rest.is_relative() && !rest.starts_with("..")).then(|| rest.to_owned())
    }
}

fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
