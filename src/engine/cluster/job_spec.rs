//! Describes one stage's work completely, for a Slurm job on another machine.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::Engine;
use crate::engine::key::KeyedStage;
use crate::engine::operator::{InputRecords, RegisteredOperator};
use crate::engine::options::RunOptions;
use crate::engine::source::Source;
use crate::engine::workflow::Workflow;
use crate::pipeline::layers::FileLayers;
use crate::pipeline::overrides::Override;
use crate::store::{Hash, StageRecord};

/// The error message for a spec that makes no sense to the job. The submitter checked it, so the
/// binary must have been replaced since.
pub const VERSION_MISMATCH: &str =
    "the tunegraph that the job started is not the one that submitted it; run again";

/// All that a Slurm job needs to run one stage. It carries the pipeline's text, so editing the file
/// while the job waits in the queue changes nothing.
#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    /// The root folder of the store.
    pub cache: PathBuf,
    /// The path and the text of the pipeline, and then of each file that it extends.
    files: Vec<(PathBuf, String)>,
    /// The `--set` arguments.
    set: Vec<String>,
    /// The index of the stage to run.
    pub(super) index: usize,
    /// The key that the submitter computed. The job must arrive at the same one.
    pub(super) key: Hash,
    /// Why the stage has to run.
    pub(super) reason: String,
    is_forced: bool,
    /// The index and the result of each stage that this one reads.
    pub(super) inputs: Vec<(usize, StageRecord)>,
    pub(super) sources: Vec<Source>,
    /// The sources of earlier stages that the inputs refer to, such as the files of a base model.
    pub(super) known: Vec<Source>,
    device: String,
    offline: bool,
    allowed_hosts: Vec<String>,
    #[serde(default)]
    allow_commands: bool,
    checkpoint_every: Duration,
}

impl JobSpec {
    /// Rebuilds the submitter's workflow.
    pub fn workflow(&self, registry: &'static [RegisteredOperator]) -> Result<Workflow> {
        let read_file = |wanted: &Path| {
            let file = self.files.iter().find(|(path, _)| path == wanted);
            file.map(|(_, text)| text.clone()).context(VERSION_MISMATCH)
        };
        let (path, text) = self.files.first().context(VERSION_MISMATCH)?;
        let (layers, _) = FileLayers::read(path, text.clone(), &read_file);
        let overrides: Option<Vec<Override>> =
            self.set.iter().map(|argument| argument.parse().ok()).collect();
        let overrides = overrides.context(VERSION_MISMATCH)?;
        let workflow = Workflow::new(layers.into(), &overrides, registry, &|_, _| true);
        let workflow = workflow.ok().context(VERSION_MISMATCH)?;
        ensure!(self.index < workflow.stages.len(), VERSION_MISMATCH);
        Ok(workflow)
    }

    /// Returns those of the submitter's options that apply inside the job.
    pub fn options(&self) -> RunOptions {
        RunOptions {
            force: self.is_forced.then_some(self.index).into_iter().collect(),
            device: self.device.clone(),
            offline: self.offline,
            allowed_hosts: self.allowed_hosts.clone(),
            allow_commands: self.allow_commands,
            checkpoint_every: self.checkpoint_every,
            ..RunOptions::default()
        }
    }
}

impl Engine<'_> {
    /// Builds the spec of a stage. It first fetches all that the stage reads, since a node may have no network.
    pub(super) fn prepare_job_spec(
        &self,
        keyed: &KeyedStage,
        inputs: &InputRecords,
        reason: &str,
    ) -> Result<JobSpec> {
        let resolver = self.source_resolver(keyed.index, self.default_fetch_policy());
        let mut known = vec![];
        for edge in keyed.stage.input_edges() {
            let artifact = inputs.artifact(edge);
            resolver.locate_artifact(artifact)?;
            let external_files = artifact.files.values().filter(|file| file.external);
            known.extend(external_files.filter_map(|file| self.known_sources.get(file.hash)));
        }
        for source in &keyed.sources {
            resolver.locate(source)?;
        }
        let pipeline = &self.workflow.pipeline;
        let files = pipeline.layers.files().iter();
        let records = inputs.0.iter();
        Ok(JobSpec {
            cache: self.store.root().to_owned(),
            files: files.map(|file| (file.path.clone(), file.text.clone())).collect(),
            set: pipeline.overrides.iter().map(|set| set.text.clone()).collect(),
            index: keyed.index,
            key: keyed.key,
            reason: reason.to_owned(),
            is_forced: self.is_forced(keyed.index),
            inputs: records.map(|(index, record)| (*index, StageRecord::clone(record))).collect(),
            sources: keyed.sources.clone(),
            known,
            device: self.options.device.clone(),
            offline: self.options.offline,
            allowed_hosts: self.options.allowed_hosts.clone(),
            allow_commands: self.options.allow_commands,
            checkpoint_every: self.options.checkpoint_every,
        })
    }
}
