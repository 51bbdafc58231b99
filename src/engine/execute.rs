//! One stage: work out its key, and then find its result, or make it and store it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::budget::Share;
use super::job::{Done, ROWS};
use super::key::KeyInputs;
use super::sources::{Fetch, Known, absence};
use super::supply::{Lost, RemoteCache};
use super::workflow::InputEdge;
use super::{
    ArtifactKind, Interrupt, Job, Observer, ResolvedStage, Source, SourceResolver, StageOutcome,
    StageStatus, Workflow,
};
use crate::services::slurm::Slurm;
use crate::store::remote::Address;
use crate::store::{Artifact, Hash, Metrics, Record, Store};
use crate::table::Table;
use crate::text::quoted_few;

#[derive(Default)]
pub struct RunOptions {
    /// Stages to run although they are cached.
    pub force: BTreeSet<usize>,
    /// Stages whose results are wanted here whole, and not only known to be on a remote.
    pub wanted: BTreeSet<usize>,
    pub remote: Option<Address>,
    pub slurm: Option<Slurm>,
    pub jobs: Option<NonZeroUsize>,
    pub threads: Option<NonZeroUsize>,
    pub keep_going: bool,
    pub offline: bool,
    pub allowed_hosts: Vec<String>,
    /// As given to `--device`.
    pub device: String,
    /// Those that it stands for, which stages take turns with.
    pub gpus: Vec<String>,
    /// Zero saves after every step.
    pub checkpoint_every: Duration,
    pub interrupt: Arc<Interrupt>,
}

pub struct Engine<'a> {
    pub(super) workflow: &'a Workflow,
    pub(super) observer: &'a dyn Observer,
    pub(super) options: RunOptions,
    pub(super) store: &'a Store,
    pub(super) known: Known,
    pub supply: Arc<RemoteCache<'a>>,
    /// The paths from the cache to the pipeline and to those that it extends. They stay the same when a
    /// project is moved whole.
    pub(super) identities: Vec<PathBuf>,
}

/// The results of the stages that one stage reads.
pub struct Inputs(pub(super) HashMap<usize, Arc<Record>>);

impl Inputs {
    /// An error lists the stages that have no result.
    pub(super) fn gather(
        workflow: &Workflow,
        index: usize,
        outcomes: &[Option<StageOutcome>],
    ) -> Result<Self, String> {
        let record = |input: usize| Some((input, outcomes[input].as_ref()?.record.clone()?));
        let missing = BTreeSet::from_iter(
            workflow.graph.inputs(index).filter(|&input| record(input).is_none()),
        );
        if !missing.is_empty() {
            return Err(quoted_few(missing.into_iter().map(|input| &workflow.stages[input].name)));
        }
        Ok(Self(workflow.graph.inputs(index).filter_map(record).collect()))
    }

    pub(super) fn metrics(&self, wire: &InputEdge) -> &Metrics {
        &self.0[&wire.stage].metrics
    }

    pub(super) fn artifact(&self, wire: &InputEdge) -> &Artifact {
        &self.0[&wire.stage].outputs[&wire.output]
    }
}

/// A stage whose key is known.
pub(super) struct Keyed<'a> {
    pub(super) index: usize,
    pub(super) step: &'a ResolvedStage,
    pub(super) sources: Vec<Source>,
    pub(super) recipe: KeyInputs,
    pub(super) key: Hash,
}

impl<'a> Engine<'a> {
    pub fn new(
        workflow: &'a Workflow,
        store: &'a Store,
        observer: &'a dyn Observer,
        options: RunOptions,
    ) -> Self {
        let files = workflow.pipeline.layers.all().iter();
        let identities = files.map(|file| store.path_from_here(&file.path)).collect();
        let supply =
            Arc::new(RemoteCache::new(store, observer, options.remote.clone(), options.offline));
        workflow
            .locked
            .iter()
            .flat_map(|locked| &locked.adoption.remote)
            .for_each(|remote| supply.meet(remote));
        Self { workflow, store, observer, options, known: Known::default(), supply, identities }
    }

    pub fn table(&self, name: &str, artifact: &Artifact) -> Result<Table> {
        let file = artifact
            .files
            .get(ROWS)
            .with_context(|| format!("`{name}` is a {}, not a table", artifact.kind))?;
        Ok(Table { name: name.to_owned(), path: self.supply.blob(name, file.hash)? })
    }

    /// Where each file of a result that `plan` found can be read.
    pub fn files(&self, index: usize, artifact: &Artifact) -> Result<BTreeMap<String, PathBuf>> {
        self.finder(index, self.fetch()).open(artifact, &self.known)
    }

    /// Shows `work` what an up-to-date stage saw when it ran. Nothing that it writes is kept.
    pub fn visit<T>(&self, index: usize, work: impl FnOnce(&Job) -> Result<T>) -> Result<T> {
        let order = self.workflow.graph.order([index]);
        let planned = order.into_iter().zip(self.plan(&[index]));
        let inputs =
            Inputs(planned.filter_map(|(step, outcome)| Some((step, outcome.record?))).collect());
        self.bring_tables(&self.workflow.stages[index], &inputs)?;
        work(&self.job(index, &inputs, &[], tempfile::tempdir()?.path()))
    }

    pub fn source(&self, hash: Hash) -> Option<Source> {
        self.known.get(hash)
    }

    pub(super) fn execute(&self, index: usize, inputs: &Inputs, share: &mut Share) -> StageOutcome {
        let step = &self.workflow.stages[index];
        let mut outcome =
            StageOutcome::new(step, StageStatus::Failed, "its sources could not be read");
        let fetch = if self.options.force.contains(&index) && !self.options.offline {
            Fetch::Afresh
        } else {
            self.fetch()
        };
        let result = match self.pinned(index) {
            Some(pinned) => pinned
                .and_then(|found| {
                    if self.options.wanted.contains(&index) {
                        self.bring(&found).map(|()| found)
                    } else {
                        Ok(found)
                    }
                })
                .inspect_err(|_| outcome.reason = "pinned".to_owned()),
            None => self.key(index, inputs, fetch).and_then(|keyed| {
                outcome.key = Some(keyed.key);
                let mut found = self.find_or_make(&keyed, inputs, share, &mut outcome)?;
                found.notes.extend(absence(&keyed.sources));
                Ok(found)
            }),
        };
        let result = result.inspect(|finished| self.name(step, finished));
        result.unwrap_or_else(|error| StageOutcome {
            error: Some(self.explain(step, &error)),
            has_lost_input: error.is::<Lost>(),
            ..outcome
        })
    }

    /// Where a message names a row of a table that is a file, it gets that file's name.
    fn explain(&self, step: &ResolvedStage, error: &anyhow::Error) -> String {
        step.wires().fold(format!("{error:#}"), |message, wire| {
            let (input, named) =
                (&self.workflow.stages[wire.stage], format!(" of `{}`:", wire.name));
            let sources = message
                .contains(&named)
                .then(|| input.operator.sources(&self.finder(wire.stage, Fetch::Never)));
            match sources.and_then(Result::ok).as_deref() {
                Some([file]) => {
                    message.replace(&named, &format!(" of `{}` ({}):", wire.name, file.label()))
                }
                _ => message,
            }
        })
    }

    /// Keeps `attempt` up to date, since that is all that is left if this fails.
    fn find_or_make(
        &self,
        keyed: &Keyed,
        inputs: &Inputs,
        share: &mut Share,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let step = keyed.step;
        if let Some(found) = self.stored(keyed) {
            let is_wanted = self.options.wanted.contains(&keyed.index)
                || step.outputs.iter().any(|output| output.is_summary);
            if !is_wanted || self.bring(&found).is_ok() {
                return Ok(found);
            }
        }
        attempt.reason = self.reason(keyed);
        self.bring_tables(step, inputs)?;
        match self.options.slurm.as_ref().filter(|_| self.is_for_a_job(step)) {
            Some(slurm) => self.delegate(slurm, keyed, inputs, attempt),
            None => self.make(keyed, inputs, share, attempt),
        }
    }

    /// An operator may hand a model on unread, but it reads every table.
    fn bring_tables(&self, step: &ResolvedStage, inputs: &Inputs) -> Result<()> {
        let mut tables = step.wires().filter(|wire| wire.kind == ArtifactKind::TABLE);
        tables.try_for_each(|wire| self.table(&step.name, inputs.artifact(wire)).map(drop))
    }

    /// Only work on a model has a use for more than one thread.
    pub(super) fn is_heavy(&self, step: &ResolvedStage) -> bool {
        let is_here =
            |wire: &InputEdge| self.workflow.stages[wire.stage].operator.endpoint().is_none();
        step.wires().any(|wire| wire.kind != ArtifactKind::TABLE && is_here(wire))
    }

    pub(super) fn make(
        &self,
        keyed: &Keyed,
        inputs: &Inputs,
        share: &mut Share,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let step = keyed.step;
        let claim = self.store.claim(keyed.key, || {
            self.observer.info(&step.name, "waiting for another run of the same stage")
        })?;
        if self.store.record(keyed.key).is_some()
            && let Some(found) = self.stored(keyed).filter(|found| !found.remote)
        {
            return Ok(StageOutcome {
                reason: "made meanwhile by another run".to_owned(),
                ..found
            });
        }
        let partial = self.store.partial(keyed.key);
        let record = share.run(&step.stage.resources, self.is_heavy(step), |gpu| {
            self.observer.started(step, &attempt.reason);
            let start = Instant::now();
            let mut job = self.job(keyed.index, inputs, &keyed.sources, claim.scratch());
            job.partial = Some(&partial);
            job.device = gpu.unwrap_or(job.device);
            let result = step.operator.run(&mut job);
            attempt.seconds = start.elapsed().as_secs_f64();
            result?;
            job.finish(keyed.recipe.facts.clone(), attempt.seconds)
        })?;
        self.store.put_record(keyed.key, &record)?;
        partial.remove();
        Ok(StageOutcome {
            seconds: attempt.seconds,
            ..self.outcome(step, keyed.key, StageStatus::Ran, &attempt.reason, record)
        })
    }

    fn job<'j>(
        &'j self,
        index: usize,
        inputs: &'j Inputs,
        sources: &'j [Source],
        scratch: &'j Path,
    ) -> Job<'j> {
        let (finder, steps) = (self.finder(index, self.fetch()), &self.workflow.stages[..]);
        let (known, options) = (&self.known, &self.options);
        Job {
            finder,
            inputs,
            known,
            scratch,
            partial: None,
            steps,
            done: Done::default(),
            sources,
            device: &options.device,
            options,
        }
    }

    pub(super) fn key(&self, index: usize, inputs: &Inputs, fetch: Fetch) -> Result<Keyed<'a>> {
        Ok(self.key_with(index, inputs, self.sources(index, fetch)?))
    }

    pub(super) fn sources(&self, index: usize, fetch: Fetch) -> Result<Vec<Source>> {
        let finder = self.finder(index, fetch);
        match &self.workflow.locked {
            Some(locked) => locked.sources(&finder),
            None => finder.step.operator.sources(&finder),
        }
    }

    pub(super) fn key_with(
        &self,
        index: usize,
        inputs: &Inputs,
        sources: Vec<Source>,
    ) -> Keyed<'a> {
        let step = &self.workflow.stages[index];
        self.known.add(&sources);
        let mut recipe = KeyInputs::new(step, &sources, |wire| inputs.artifact(wire).hash());
        recipe.add_metrics(step, |wire, name| inputs.metrics(wire).get(name).copied());
        Keyed { index, step, sources, key: recipe.key(), recipe }
    }

    pub(super) fn fetch(&self) -> Fetch {
        if self.options.offline { Fetch::Offline } else { Fetch::IfMissing }
    }

    pub(super) fn finder(&self, index: usize, fetch: Fetch) -> SourceResolver<'a> {
        SourceResolver {
            pipeline: &self.workflow.pipeline,
            step: &self.workflow.stages[index],
            store: self.store,
            observer: self.observer,
            supply: self.supply.clone(),
            fetch,
        }
    }
}
