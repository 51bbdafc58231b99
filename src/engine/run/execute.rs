//! Brings one stage up to date: computes its key, and then finds its result, or runs it and stores that.
//!
//! Several functions here take an `attempt`. It is the outcome that is reported if they fail, so
//! they fill in its key, reason and duration as soon as they know them.

use std::path::Path;
use std::time::Instant;

use anyhow::{Result, ensure};

use super::resources::{ResourceLease, StageDemand};
use crate::engine::Engine;
use crate::engine::cache::LostBlobError;
use crate::engine::interrupt::INTERRUPTED;
use crate::engine::key::KeyedStage;
use crate::engine::operator::{ArtifactKind, InputRecords, Job, JobStage};
use crate::engine::outcome::{StageOutcome, StageStatus};
use crate::engine::source::{FetchPolicy, Source, absent_sources_note};
use crate::engine::workflow::ResolvedStage;
use crate::model::OutOfDeviceMemory;

/// A stage that reads less than this is over too soon to gain from more threads.
const MIN_PARALLEL_BYTES: u64 = 2 << 20;

impl Engine<'_> {
    /// Brings a stage up to date. An error becomes an outcome with the status `Failed`.
    pub(super) fn execute(
        &self,
        index: usize,
        inputs: &InputRecords,
        lease: &mut ResourceLease,
    ) -> StageOutcome {
        let stage = &self.workflow.stages[index];
        let mut attempt = stage.outcome(StageStatus::Failed, "its sources could not be read");
        let result = match &stage.declaration.pin {
            Some(pin) => {
                attempt.reason = "pinned".to_owned();
                self.use_pinned(index, pin)
            }
            None => self.find_or_run(index, inputs, lease, &mut attempt),
        };
        match result {
            Ok(outcome) => {
                self.mark_latest(stage, &outcome);
                outcome
            }
            Err(error) => StageOutcome {
                error: Some(self.describe_error(stage, &error)),
                has_lost_input: error.is::<LostBlobError>(),
                ..attempt
            },
        }
    }

    fn use_pinned(&self, index: usize, pin: &str) -> Result<StageOutcome> {
        let outcome = self.find_pinned(index, pin)?;
        if self.options.needed_locally.contains(&index) {
            self.fetch_outputs(&outcome)?;
        }
        Ok(outcome)
    }

    fn find_or_run(
        &self,
        index: usize,
        inputs: &InputRecords,
        lease: &mut ResourceLease,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let fetch = if self.is_forced(index) && !self.options.offline {
            FetchPolicy::Refresh
        } else {
            self.default_fetch_policy()
        };
        let keyed = self.compute_key(index, inputs, fetch)?;
        attempt.key = Some(keyed.key);
        let mut outcome = match self.find_usable(&keyed) {
            Some(cached) => cached,
            None => {
                attempt.reason = self.reason_to_run(&keyed);
                self.fetch_input_tables(keyed.stage, inputs)?;
                match &self.options.slurm {
                    Some(slurm) if self.needs_cluster_job(keyed.stage) => {
                        self.run_on_cluster(slurm, &keyed, inputs, attempt)?
                    }
                    _ => self.run_locally(&keyed, inputs, lease, attempt)?,
                }
            }
        };
        if outcome.key == Some(keyed.key) {
            outcome.notes.extend(self.later_version_note(&keyed));
        }
        outcome.notes.extend(absent_sources_note(&keyed.sources));
        Ok(outcome)
    }

    /// Returns the cached result, unless its outputs are needed on this machine and cannot be fetched.
    fn find_usable(&self, keyed: &KeyedStage) -> Option<StageOutcome> {
        let cached = self.find_cached_unless_forced(keyed)?;
        let is_needed_locally = self.options.needed_locally.contains(&keyed.index)
            || keyed.stage.outputs.iter().any(|output| output.is_summary);
        (!is_needed_locally || self.fetch_outputs(&cached).is_ok()).then_some(cached)
    }

    /// Fetches the input tables that are only on a remote. An operator reads every table, whereas
    /// it may forward a model unread, so models are fetched on demand.
    pub(in crate::engine) fn fetch_input_tables(
        &self,
        stage: &ResolvedStage,
        inputs: &InputRecords,
    ) -> Result<()> {
        for edge in stage.input_edges().filter(|edge| edge.kind == ArtifactKind::TABLE) {
            self.table(&stage.name, inputs.artifact(edge))?;
        }
        Ok(())
    }

    /// Runs the stage's operator in this process, and stores its result. Only one process at a time
    /// works on a key.
    pub(in crate::engine) fn run_locally(
        &self,
        keyed: &KeyedStage,
        inputs: &InputRecords,
        lease: &mut ResourceLease,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let stage = keyed.stage;
        let claim = self.store.lock_key(keyed.key, || {
            self.observer.info(&stage.name, "waiting for another run of the same stage")
        })?;
        if self.store.record(keyed.key).is_some()
            && let Some(cached) = self.find_cached_unless_forced(keyed)
            && !cached.remote
        {
            return Ok(StageOutcome {
                reason: "made meanwhile by another run".to_owned(),
                ..cached
            });
        }
        let partial = self.store.partial_work(keyed.key);
        if self.is_forced(keyed.index) {
            partial.begin_forced_run()?;
        }
        let record =
            lease.run(&stage.declaration.resources, self.demand(keyed, inputs), |gpu| {
                self.observer.started(&stage.name, &attempt.reason);
                let start = Instant::now();
                let mut job = self.new_job(keyed.index, inputs, &keyed.sources, claim.scratch());
                job.partial = Some(&partial);
                job.device = gpu.unwrap_or(job.device);
                let result = stage.operator.run(&mut job).map_err(OutOfDeviceMemory::explain);
                attempt.seconds = start.elapsed().as_secs_f64();
                // Slurm signals a job's programs too, and their end is then no failure of the stage.
                let has_lost_program = result.is_err() && !stage.operator.commands().is_empty();
                ensure!(!(has_lost_program && self.options.interrupt.is_requested()), INTERRUPTED);
                result?;
                job.finish(keyed.key_inputs.facts.clone(), attempt.seconds)
            })?;
        self.store.put_record(keyed.key, &record)?;
        partial.remove();
        Ok(StageOutcome {
            seconds: attempt.seconds,
            ..self.outcome_with_record(stage, keyed.key, StageStatus::Ran, &attempt.reason, record)
        })
    }

    fn demand(&self, keyed: &KeyedStage, inputs: &InputRecords) -> StageDemand {
        let stage = keyed.stage;
        if self.workflow.is_heavy(stage) {
            return StageDemand::Heavy;
        }
        if !stage.operator.is_parallel(&keyed.sources) {
            return StageDemand::OneThread;
        }
        let tables = stage.input_edges().flat_map(|edge| inputs.artifact(edge).files.values());
        let tables = tables.map(|file| self.store.blob_path(file.hash));
        let sources = (keyed.sources.iter()).map(|source| {
            source.external_path().unwrap_or_else(|| self.store.blob_path(source.hash))
        });
        let sizes = tables.chain(sources).filter_map(|path| Some(path.metadata().ok()?.len()));
        if sizes.sum::<u64>() >= MIN_PARALLEL_BYTES {
            StageDemand::FreeThreads
        } else {
            StageDemand::OneThread
        }
    }

    pub(in crate::engine) fn new_job<'j>(
        &'j self,
        index: usize,
        inputs: &'j InputRecords,
        sources: &'j [Source],
        scratch: &'j Path,
    ) -> Job<'j> {
        let stages = &self.workflow.stages;
        let stage = &stages[index];
        let input_endpoints = stage
            .inputs
            .iter()
            .filter_map(|(&port, edges)| {
                Some((port, stages[edges.first()?.stage].operator.endpoint()?))
            })
            .collect();
        let job_stage = JobStage {
            name: &stage.name,
            op: stage.definition.spec.name,
            seed: stage.seed(),
            inputs: &stage.inputs,
            outputs: &stage.outputs,
            input_endpoints,
        };
        let resolver = self.source_resolver(index, self.default_fetch_policy());
        Job::new(job_stage, inputs, sources, resolver, scratch, &self.options)
    }

    /// Formats an error. Where it names a row of an input that was loaded from a single file, the
    /// name of that file is added.
    fn describe_error(&self, stage: &ResolvedStage, error: &anyhow::Error) -> String {
        let mut message = format!("{error:#}");
        for edge in stage.input_edges() {
            let mention = format!(" of `{}`:", edge.name);
            if !message.contains(&mention) {
                continue;
            }
            let resolver = self.source_resolver(edge.stage, FetchPolicy::Never);
            let sources = self.workflow.stages[edge.stage].operator.sources(&resolver);
            if let Ok([file]) = sources.as_deref() {
                let with_file = format!(" of `{}` ({}):", edge.name, file.label());
                message = message.replace(&mention, &with_file);
            }
        }
        message
    }
}
