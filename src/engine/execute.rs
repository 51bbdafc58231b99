//! One stage: work out its key, and then find its result, or make it and store it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::budget::Share;
use super::job::{Done, ROWS};
use super::key::Recipe;
use super::sources::{Fetch, Known};
use super::workflow::Wire;
use super::{Finder, Interrupt, Job, Kind, Observer, Outcome, Source, Status, Step, Workflow};
use crate::store::{Artifact, Hash, Metrics, Record, Store};
use crate::table::Table;
use crate::text::some_of;

/// For each stage of each pipeline, the key that it had last: what a change is explained against.
const HISTORY: &str = "history";

#[derive(Default)]
pub struct Options {
    /// Stages to run although they are cached.
    pub force: BTreeSet<usize>,
    pub jobs: Option<NonZeroUsize>,
    pub threads: Option<NonZeroUsize>,
    pub keep_going: bool,
    pub offline: bool,
    pub allowed_hosts: Vec<String>,
    /// As given to `--device`.
    pub device: String,
    /// Zero saves after every step.
    pub checkpoint_every: Duration,
    pub interrupt: Arc<Interrupt>,
}

pub struct Engine<'a> {
    pub(super) workflow: &'a Workflow,
    pub(super) observer: &'a dyn Observer,
    pub(super) options: Options,
    pub(super) store: &'a Store,
    pub(super) known: Known,
    /// The paths from the cache to the pipeline and to those that it extends. They stay the same when a
    /// project is moved whole.
    pub(super) identities: Vec<PathBuf>,
}

/// The results of the stages that one stage reads.
pub struct Inputs(HashMap<usize, Arc<Record>>);

impl Inputs {
    /// An error lists the stages that have no result.
    pub(super) fn gather(
        workflow: &Workflow,
        index: usize,
        outcomes: &[Option<Outcome>],
    ) -> Result<Self, String> {
        let record = |input: usize| Some((input, outcomes[input].as_ref()?.record.clone()?));
        let missing = BTreeSet::from_iter(
            workflow.graph.inputs(index).filter(|&input| record(input).is_none()),
        );
        if !missing.is_empty() {
            return Err(some_of(missing.into_iter().map(|input| &workflow.steps[input].name)));
        }
        Ok(Self(workflow.graph.inputs(index).filter_map(record).collect()))
    }

    pub(super) fn metrics(&self, wire: &Wire) -> &Metrics {
        &self.0[&wire.step].metrics
    }

    pub(super) fn artifact(&self, wire: &Wire) -> &Artifact {
        &self.0[&wire.step].outputs[&wire.output]
    }
}

/// A stage whose key is known.
pub(super) struct Keyed<'a> {
    index: usize,
    step: &'a Step,
    sources: Vec<Source>,
    recipe: Recipe,
    pub(super) key: Hash,
}

impl<'a> Engine<'a> {
    pub fn new(
        workflow: &'a Workflow,
        store: &'a Store,
        observer: &'a dyn Observer,
        options: Options,
    ) -> Self {
        let identities =
            workflow.pipeline.layers.paths().map(|path| store.path_from_here(path)).collect();
        Self { workflow, store, observer, options, known: Known::default(), identities }
    }

    pub fn table(&self, name: &str, artifact: &Artifact) -> Result<Table> {
        let file = artifact
            .files
            .get(ROWS)
            .with_context(|| format!("`{name}` is a {}, not a table", artifact.kind))?;
        Ok(Table { name: name.to_owned(), path: self.store.blob(file.hash) })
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
        work(&self.job(index, &inputs, &[], tempfile::tempdir()?.path()))
    }

    pub fn source(&self, hash: Hash) -> Option<Source> {
        self.known.get(hash)
    }

    pub(super) fn execute(&self, index: usize, inputs: &Inputs, share: &mut Share) -> Outcome {
        let step = &self.workflow.steps[index];
        let mut outcome = Outcome::new(step, Status::Failed, "its sources could not be read");
        let fetch = if self.options.force.contains(&index) && !self.options.offline {
            Fetch::Afresh
        } else {
            self.fetch()
        };
        let result = match self.pinned(index) {
            Some(pinned) => pinned.inspect_err(|_| outcome.reason = "pinned".to_owned()),
            None => self.key(index, inputs, fetch).and_then(|keyed| {
                outcome.key = Some(keyed.key);
                self.find_or_make(&keyed, inputs, share, &mut outcome)
            }),
        };
        let result = result.inspect(|finished| self.name(step, finished));
        result
            .unwrap_or_else(|error| Outcome { error: Some(self.explain(step, &error)), ..outcome })
    }

    /// Where a message names a row of a table that is a file, it gets that file's name.
    fn explain(&self, step: &Step, error: &anyhow::Error) -> String {
        step.wires().fold(format!("{error:#}"), |message, wire| {
            let (input, named) = (&self.workflow.steps[wire.step], format!(" of `{}`:", wire.name));
            let sources = message
                .contains(&named)
                .then(|| input.operator.sources(&self.finder(wire.step, Fetch::Never)));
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
        attempt: &mut Outcome,
    ) -> Result<Outcome> {
        let step = keyed.step;
        if let Some(record) = self.stored(keyed) {
            return Ok(self.outcome(step, keyed.key, Status::Cached, "up to date", record));
        }
        attempt.reason = self.reason(keyed);
        let claim = self.store.claim(keyed.key, || {
            self.observer.remark(&step.name, "waiting for another run of the same stage")
        })?;
        if let Some(record) = self.stored(keyed) {
            return Ok(self.outcome(
                step,
                keyed.key,
                Status::Cached,
                "made meanwhile by another run",
                record,
            ));
        }
        // Only work on a model has a use for more than one thread.
        let is_here = |wire: &Wire| self.workflow.steps[wire.step].operator.endpoint().is_none();
        let is_heavy = step.wires().any(|wire| wire.kind != Kind::TABLE && is_here(wire));
        let partial = self.store.partial(keyed.key);
        let record = share.run(&step.stage.resources, is_heavy, || {
            self.observer.started(step, &attempt.reason);
            let start = Instant::now();
            let mut job = self.job(keyed.index, inputs, &keyed.sources, claim.scratch());
            job.partial = Some(&partial);
            let result = step.operator.run(&mut job);
            attempt.seconds = start.elapsed().as_secs_f64();
            result?;
            job.finish(keyed.recipe.facts.clone(), attempt.seconds)
        })?;
        self.store.put_record(keyed.key, &record)?;
        partial.remove();
        Ok(Outcome {
            seconds: attempt.seconds,
            ..self.outcome(step, keyed.key, Status::Ran, &attempt.reason, record)
        })
    }

    fn job<'j>(
        &'j self,
        index: usize,
        inputs: &'j Inputs,
        sources: &'j [Source],
        scratch: &'j Path,
    ) -> Job<'j> {
        let (finder, steps) = (self.finder(index, self.fetch()), &self.workflow.steps[..]);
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
            options,
        }
    }

    pub(super) fn key(&self, index: usize, inputs: &Inputs, fetch: Fetch) -> Result<Keyed<'a>> {
        let step = &self.workflow.steps[index];
        let sources = step.operator.sources(&self.finder(index, fetch))?;
        self.known.add(&sources);
        let mut recipe = Recipe::new(step, &sources, |wire| inputs.artifact(wire).hash());
        recipe.add_metrics(step, |wire, name| inputs.metrics(wire).get(name).copied());
        Ok(Keyed { index, step, sources, key: recipe.key(), recipe })
    }

    pub(super) fn stored(&self, keyed: &Keyed) -> Option<Record> {
        let is_whole = |record: &Record| {
            keyed.step.outputs.iter().all(|output| record.outputs.contains_key(&*output.name))
        };
        (!self.options.force.contains(&keyed.index))
            .then(|| self.store.result(keyed.key))?
            .filter(is_whole)
    }

    /// The key that a stage had when it last ran in this pipeline, or else in one that this extends.
    pub(super) fn last_key(&self, step: &Step) -> Option<Hash> {
        self.identities
            .iter()
            .find_map(|pipeline| self.store.recall(HISTORY, history_name(pipeline, step)))
    }

    pub(super) fn reason(&self, keyed: &Keyed) -> String {
        let last = self.last_key(keyed.step);
        let reason = if self.options.force.contains(&keyed.index) {
            "forced".to_owned()
        } else if last == Some(keyed.key) || self.store.record(keyed.key).is_some() {
            "its stored result is missing or damaged".to_owned()
        } else {
            last.and_then(|key| self.store.record(key))
                .map_or("not run before".to_owned(), |record| keyed.recipe.changes(&record.facts))
        };
        let is_begun = self.store.partial(keyed.key).files().next().is_some();
        if is_begun { format!("{reason}; it goes on from where it stopped") } else { reason }
    }

    pub(super) fn outcome(
        &self,
        step: &Step,
        key: Hash,
        status: Status,
        reason: &str,
        record: Record,
    ) -> Outcome {
        Outcome {
            key: Some(key),
            metrics: record.metrics.clone(),
            outputs: record
                .outputs
                .keys()
                .map(|name| (name.clone(), self.store.view(&record, name)))
                .collect(),
            notes: record.notes.clone(),
            record: Some(Arc::new(record)),
            ..Outcome::new(step, status, reason)
        }
    }

    /// Notes that this is the stage's newest result. The result is good even if that fails.
    fn name(&self, step: &Step, outcome: &Outcome) {
        let (stage, history) = (&step.name, history_name(&self.identities[0], step));
        let pipeline =
            self.workflow.pipeline.path().file_stem().unwrap_or_default().to_string_lossy();
        let named = outcome.record.iter().try_for_each(|record| {
            if self.store.recall(HISTORY, history) != outcome.key {
                self.store.remember(HISTORY, history, &outcome.key)?;
            }
            self.store.name(&pipeline, stage, record, |hash| self.known.get(hash)?.outside())
        });
        if let Err(error) = named {
            self.observer.remark(stage, &format!("could not link it under `latest`: {error:#}"));
        }
    }

    fn fetch(&self) -> Fetch {
        if self.options.offline { Fetch::Offline } else { Fetch::IfMissing }
    }

    pub(super) fn finder(&self, index: usize, fetch: Fetch) -> Finder<'a> {
        Finder {
            pipeline: &self.workflow.pipeline,
            step: &self.workflow.steps[index],
            store: self.store,
            observer: self.observer,
            fetch,
        }
    }
}

fn history_name(pipeline: &Path, step: &Step) -> Hash {
    Hash::of_parts([pipeline.as_os_str().as_encoded_bytes(), step.name.as_bytes()])
}
