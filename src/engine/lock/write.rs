//! Making a lock that holds no path of this machine and no secret.

use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::{Lock, LockedSource, LockedStage, Parent, VERSION, Whence};
use crate::engine::key::KeyInputs;
use crate::engine::sources::Origin;
use crate::engine::{
    Engine, OperatorDefinition, ResolvedStage, Source, StageOutcome, Workflow, hide_secrets,
};
use crate::pipeline::overrides::Override;
use crate::store::{Hash, Metrics};

const CANNOT_HOLD: &str = "which a lock file cannot hold; use a path inside the project, or write the value in the pipeline";

/// Without those that say how a run went, and not what it gave.
pub(super) fn lasting(metrics: &Metrics) -> Metrics {
    let lasts = |name: &str| !name.ends_with("_per_second") && name != "requests";
    metrics
        .iter()
        .filter(|(name, _)| lasts(name))
        .map(|(name, value)| (name.clone(), *value))
        .collect()
}

impl Engine<'_> {
    /// `outcomes` are those of all stages. A file inside `project` is named by its path from the pipeline.
    pub fn lock(
        &self,
        outcomes: &[StageOutcome],
        (project, cpu): (&Path, String),
        registry: &'static [OperatorDefinition],
    ) -> Result<Lock> {
        let (steps, pipeline) = (&self.workflow.stages, &self.workflow.pipeline);
        let sources = (0..steps.len()).map(|index| {
            self.sources(index, self.fetch())
                .with_context(|| format!("`{}` cannot be locked", steps[index].name))
        });
        let sources = sources.collect::<Result<Vec<_>>>()?;
        let set = pipeline
            .overrides
            .iter()
            .map(|set| portable(set, steps, &sources))
            .collect::<Result<Vec<_>>>()?;
        // The stages as they will be for whoever has only the lock.
        let theirs = Workflow::new(pipeline.layers.clone(), &set, registry, &|_, _| true).ok();
        let essence = |step: &ResolvedStage| {
            (step.name.clone(), KeyInputs::new(step, &[], |_| Hash::of_bytes(&[])).key())
        };
        let theirs =
            theirs.filter(|theirs| theirs.stages.iter().map(essence).eq(steps.iter().map(essence)));
        let theirs = theirs.with_context(|| format!("a path or a URL's query from --set is part of a stage's name or settings, {CANNOT_HOLD}"))?;

        let folder = pipeline.path().with_file_name("");
        let mut stages =
            Vec::from_iter(theirs.stages.iter().zip(&sources).map(|(step, sources)| {
                let lock = |source: &Source| LockedSource {
                    whence: whence(source, &folder, project),
                    part: source.name.clone(),
                    hash: source.hash,
                };
                LockedStage {
                    op: step.definition.spec.name.to_owned(),
                    key: None,
                    location: (!sources.is_empty())
                        .then(|| step.definition.location(&step.parameters)),
                    sources: sources.iter().map(lock).collect(),
                    outputs: Default::default(),
                    metrics: Default::default(),
                }
            }));
        for outcome in outcomes {
            let Some((index, record)) =
                pipeline.stages.get_index_of(&outcome.name).zip(outcome.record.as_ref())
            else {
                continue;
            };
            let stage = &mut stages[index];
            (stage.key, stage.outputs, stage.metrics) =
                (outcome.key, record.output_hashes(), lasting(&record.metrics));
        }
        let parents = pipeline.layers.parents().iter().map(|parent| {
            let hash = Hash::of_bytes(parent.text.as_bytes());
            let mut before = self.workflow.locked.iter().flat_map(|locked| locked.lock.files());
            let absent = before.find(|(_, own)| *own == hash && !parent.path.exists());
            Parent {
                whence: absent.map_or_else(
                    || local(&parent.path, &folder, project),
                    |(whence, _)| whence.clone(),
                ),
                hash,
            }
        });
        Ok(Lock {
            version: VERSION,
            tunegraph: env!("CARGO_PKG_VERSION").to_owned(),
            cpu,
            set: set.into_iter().map(|set| set.text).collect(),
            parents: parents.collect(),
            stages: steps.iter().map(|step| step.name.clone()).zip(stages).collect(),
        })
    }
}

/// A `--set` that names files by a path of this machine keeps only the last part of that.
fn portable(set: &Override, steps: &[ResolvedStage], sources: &[Vec<Source>]) -> Result<Override> {
    let names_files = |(step, sources): (&ResolvedStage, &Vec<Source>)| {
        sources.iter().any(|source| matches!(source.origin, Origin::File(..)))
            && step
                .definition
                .unkeyed(&step.parameters)
                .any(|(name, _)| step.stage.takes(name, set))
    };
    let mut value = set.value.clone();
    hide_secrets(&mut value);
    if leads_outside(&value) && steps.iter().zip(sources).any(names_files) {
        let path = value.as_str().with_context(|| {
            format!("--set {} lists paths of this machine, {CANNOT_HOLD}", set.path.join("."))
        })?;
        value = Value::from(format!("(locked)/{}", name_of(Path::new(path))));
    }
    Ok(set.with_value(value))
}

fn leads_outside(value: &Value) -> bool {
    match value {
        Value::String(path) => {
            path.starts_with(['/', '~']) || path.split('/').any(|part| part == "..")
        }
        Value::Array(items) => items.iter().any(leads_outside),
        Value::Object(map) => map.values().any(leads_outside),
        _ => false,
    }
}

fn whence(source: &Source, folder: &Path, project: &Path) -> Whence {
    match &source.origin {
        Origin::File(path, _) => local(path, folder, project),
        Origin::Absent(whence) => whence.clone(),
        Origin::Url(_) => Whence::Url { url: source.label() },
        Origin::Hub(snapshot, file) => Whence::Hub {
            hub: format!(
                "{}{}",
                if snapshot.repo.is_dataset { "datasets/" } else { "" },
                snapshot.repo.id
            ),
            commit: snapshot.commit.clone(),
            file: file.clone(),
            blob: snapshot.files.get(file).cloned().unwrap_or_default(),
        },
    }
}

fn local(path: &Path, folder: &Path, project: &Path) -> Whence {
    // Only its folder is resolved, since the file itself may be a link into some store.
    let full = |path: &Path| path.join(".").canonicalize().ok();
    let inside = full(&path.with_file_name("")).filter(|own| own.starts_with(project));
    let from_folder =
        inside.zip(full(folder)).and_then(|(own, folder)| pathdiff::diff_paths(own, folder));
    let as_written = || {
        Some(
            path.strip_prefix(folder)
                .ok()
                .filter(|rest| rest.is_relative() && !rest.starts_with(".."))?
                .to_owned(),
        )
    };
    match from_folder.map(|own| own.join(name_of(path))).or_else(as_written) {
        Some(file) => Whence::File { file },
        None => Whence::Outside { outside: name_of(path) },
    }
}

fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
