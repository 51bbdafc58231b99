//! One stage's work, written out for a job on another machine. It carries the pipeline's text, so an
//! edit while the job waits in the queue changes nothing.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::execute::{Inputs, Keyed};
use super::interrupt::INTERRUPTED;
use super::{Engine, OperatorDefinition, RunOptions, Source, StageOutcome, StageStatus, Workflow};
use crate::pipeline::layers::Layers;
use crate::pipeline::overrides::Override;
use crate::store::{Hash, Record, Store};

const FAILURES: &str = "failures";
const OTHER_RELEASE: &str =
    "the tunegraph that the job started is not the one that submitted it; run again";

#[derive(Serialize, Deserialize)]
pub struct JobSpec {
    pub cache: PathBuf,
    /// The pipeline and those that it extends, each with its text.
    files: Vec<(PathBuf, String)>,
    set: Vec<String>,
    index: usize,
    key: Hash,
    reason: String,
    is_forced: bool,
    inputs: Vec<(usize, Record)>,
    sources: Vec<Source>,
    /// Those that the inputs refer to.
    known: Vec<Source>,
    device: String,
    offline: bool,
    allowed_hosts: Vec<String>,
    checkpoint_every: Duration,
}

impl JobSpec {
    pub fn workflow(&self, registry: &'static [OperatorDefinition]) -> Result<Workflow> {
        let open = |wanted: &std::path::Path| {
            let found = self.files.iter().find(|(path, _)| path == wanted);
            found.map(|(_, text)| text.clone()).context(OTHER_RELEASE)
        };
        let (path, text) = self.files.first().context(OTHER_RELEASE)?;
        let overrides =
            self.set.iter().map(|set| set.parse()).collect::<Result<Vec<Override>, _>>().ok();
        let (layers, _) = Layers::read(path, text.clone(), &open);
        let workflow =
            Workflow::new(layers.into(), &overrides.context(OTHER_RELEASE)?, registry, &|_, _| {
                true
            });
        workflow.ok().filter(|workflow| self.index < workflow.stages.len()).context(OTHER_RELEASE)
    }

    pub fn options(&self) -> RunOptions {
        RunOptions {
            force: self.is_forced.then_some(self.index).into_iter().collect(),
            device: self.device.clone(),
            offline: self.offline,
            allowed_hosts: self.allowed_hosts.clone(),
            checkpoint_every: self.checkpoint_every,
            ..RunOptions::default()
        }
    }
}

/// Why a job failed, as it told it.
pub(super) fn failure(store: &Store, key: Hash, job: u64) -> Option<String> {
    store.recall(FAILURES, failure_name(key, job))
}

fn failure_name(key: Hash, job: u64) -> Hash {
    Hash::of_parts([key.to_string(), job.to_string()])
}

impl Engine<'_> {
    /// It first fetches all that the stage reads, since a node may have no network.
    pub(super) fn order(&self, keyed: &Keyed, inputs: &Inputs, reason: &str) -> Result<JobSpec> {
        let (finder, pipeline) = (self.finder(keyed.index, self.fetch()), &self.workflow.pipeline);
        let artifacts = || keyed.step.wires().map(|wire| inputs.artifact(wire));
        artifacts().try_for_each(|artifact| finder.open(artifact, &self.known).map(drop))?;
        keyed.sources.iter().try_for_each(|source| finder.locate(source).map(drop))?;
        let external =
            artifacts().flat_map(|artifact| artifact.files.values()).filter(|file| file.external);
        Ok(JobSpec {
            cache: self.store.root().to_owned(),
            files: pipeline
                .layers
                .all()
                .iter()
                .map(|file| (file.path.clone(), file.text.clone()))
                .collect(),
            set: pipeline.overrides.iter().map(|set| set.text.clone()).collect(),
            index: keyed.index,
            key: keyed.key,
            reason: reason.to_owned(),
            is_forced: self.options.force.contains(&keyed.index),
            inputs: inputs
                .0
                .iter()
                .map(|(index, record)| (*index, Record::clone(record)))
                .collect(),
            sources: keyed.sources.clone(),
            known: external.filter_map(|file| self.known.get(file.hash)).collect(),
            device: self.options.device.clone(),
            offline: self.options.offline,
            allowed_hosts: self.options.allowed_hosts.clone(),
            checkpoint_every: self.options.checkpoint_every,
        })
    }

    /// What a job does. Its record, or the failure that it leaves, tells the submitter how it went.
    pub fn fulfil(&self, order: JobSpec, job: u64, threads: NonZeroUsize) -> Result<()> {
        self.known.add(&order.known);
        let inputs = Inputs(
            order.inputs.into_iter().map(|(index, record)| (index, Arc::new(record))).collect(),
        );
        let keyed = self.key_with(order.index, &inputs, order.sources);
        ensure!(keyed.key == order.key, OTHER_RELEASE);
        let mut attempt = StageOutcome::new(keyed.step, StageStatus::Failed, order.reason);
        let budget = Budget::new(threads.get(), None, &[]);
        match self.make(&keyed, &inputs, &mut budget.share(), &mut attempt) {
            Ok(outcome) => self.observer.finished(&outcome),
            Err(error) => {
                let message = format!("{error:#}");
                if message != INTERRUPTED {
                    self.store.preserve(FAILURES, failure_name(order.key, job), &message)?;
                }
                return Err(anyhow!(message));
            }
        }
        Ok(())
    }
}
