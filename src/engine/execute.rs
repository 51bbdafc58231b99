//! One stage: work out its key, and then find its result, or make it and store it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result};

use super::budget::Share;
use super::job::{Done, ROWS};
use super::key::Recipe;
use super::outcome::{Host, Touches};
use super::sources::{Fetch, Known, NotFetched};
use super::workflow::Wire;
use super::{Finder, Job, Kind, Observer, Outcome, Source, Status, Step, Workflow};
use crate::store::{Artifact, Hash, Record, Store};
use crate::table::Table;
use crate::text::quoted;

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
}

pub struct Engine<'a> {
    pub(super) workflow: &'a Workflow,
    pub(super) observer: &'a dyn Observer,
    pub(super) options: Options,
    store: &'a Store,
    known: Known,
    /// The pipeline's path from the cache, which stays the same when a project is moved whole.
    identity: PathBuf,
}

/// The results of the stages that one stage reads.
pub struct Inputs(HashMap<usize, Arc<Record>>);

impl Inputs {
    /// An error lists the stages that have no result.
    pub(super) fn gather(step: &Step, outcomes: &[Option<Outcome>]) -> Result<Self, String> {
        let record = |wire: &Wire| outcomes[wire.step].as_ref()?.record.clone();
        let missing: BTreeSet<&str> = step
            .wires()
            .filter(|wire| record(wire).is_none())
            .filter_map(|wire| wire.name.split('.').next())
            .collect();
        if !missing.is_empty() {
            return Err(quoted(missing));
        }
        Ok(Self(step.wires().filter_map(|wire| Some((wire.step, record(wire)?))).collect()))
    }

    pub(super) fn artifact(&self, wire: &Wire) -> &Artifact {
        &self.0[&wire.step].outputs[&wire.output]
    }
}

/// A stage whose key is known.
struct Keyed<'a> {
    index: usize,
    step: &'a Step,
    sources: Vec<Source>,
    recipe: Recipe,
    key: Hash,
}

impl<'a> Engine<'a> {
    pub fn new(
        workflow: &'a Workflow,
        store: &'a Store,
        observer: &'a dyn Observer,
        options: Options,
    ) -> Self {
        let identity = store.path_from_here(&workflow.pipeline.path);
        Self { workflow, store, observer, options, known: Known::default(), identity }
    }

    /// What a run of `targets` would do. It downloads nothing and runs nothing.
    pub fn plan(&self, targets: &[usize]) -> Vec<Outcome> {
        let order = self.workflow.pipeline.graph.order(targets.iter().copied());
        let mut outcomes = vec![None; self.workflow.steps.len()];
        let mut makers: HashMap<Hash, &str> = HashMap::new();
        for &index in &order {
            let step = &self.workflow.steps[index];
            let mut outcome = self.predict(index, Inputs::gather(step, &outcomes));
            outcome.touches = Some(self.touches(index));
            if let (Status::Stale, Some(key)) = (outcome.status, outcome.key) {
                let maker = *makers.entry(key).or_insert(&step.name);
                if maker != step.name && !self.options.force.contains(&index) {
                    outcome.status = Status::Waiting;
                    outcome.reason = format!("it is the same as `{maker}`");
                }
            }
            outcomes[index] = Some(outcome);
        }
        order.into_iter().filter_map(|index| outcomes[index].take()).collect()
    }

    fn touches(&self, index: usize) -> Touches {
        let (steps, finder) = (&self.workflow.steps, self.finder(index, Fetch::Never));
        let (step, mut touches) = (&steps[index], Touches::default());
        match step.operator.sources(&finder) {
            Ok(sources) => touches.files.extend(sources.iter().map(Source::label)),
            Err(error) => touches.files.extend(error.downcast().map(|NotFetched(source)| source)),
        }
        // A stage with no inputs only describes a service, for others to call.
        let callers =
            step.wires().map(|wire| &steps[wire.step]).filter(|other| other.inputs.is_empty());
        let callers = callers.chain(Some(step).filter(|step| !step.inputs.is_empty()));
        for endpoint in callers.filter_map(|step| step.operator.endpoint()) {
            touches.hosts.push(Host {
                host: endpoint.host().to_owned(),
                needs_permission: endpoint.needs_permission(),
                key_env: endpoint.key_env,
            });
        }
        touches
    }

    fn predict(&self, index: usize, inputs: Result<Inputs, String>) -> Outcome {
        let step = &self.workflow.steps[index];
        let stale = |reason: String| Outcome::new(step, Status::Stale, reason);
        match inputs.map(|inputs| self.key(index, &inputs, Fetch::Never)) {
            Err(_) if self.options.force.contains(&index) => stale("forced".to_owned()),
            Err(missing) => Outcome::new(step, Status::Waiting, format!("waits for {missing}")),
            Ok(Err(error)) => match error.downcast_ref() {
                Some(NotFetched(source)) => stale(format!("{source} has not been downloaded")),
                None => stale(format!("{error:#}")),
            },
            Ok(Ok(keyed)) => match self.stored(&keyed) {
                Some(record) => self.outcome(&keyed, Status::Cached, "up to date", record),
                None => Outcome { key: Some(keyed.key), ..stale(self.reason(&keyed)) },
            },
        }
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
        let order = self.workflow.pipeline.graph.order([index]);
        let planned = order.into_iter().zip(self.plan(&[index]));
        let inputs =
            Inputs(planned.filter_map(|(step, outcome)| Some((step, outcome.record?))).collect());
        work(&self.job(index, &inputs, &[], tempfile::tempdir()?.path()))
    }

    pub fn source(&self, hash: Hash) -> Option<Source> {
        self.known.get(hash)
    }

    pub(super) fn sweep(&self) {
        self.store.sweep();
    }

    pub(super) fn execute(&self, index: usize, inputs: &Inputs, share: &mut Share) -> Outcome {
        let step = &self.workflow.steps[index];
        let mut outcome = Outcome::new(step, Status::Failed, "its sources could not be read");
        let fetch = if self.options.force.contains(&index) && !self.options.offline {
            Fetch::Afresh
        } else {
            self.fetch()
        };
        let result = self.key(index, inputs, fetch).and_then(|keyed| {
            outcome.key = Some(keyed.key);
            let finished = self.find_or_make(&keyed, inputs, share, &mut outcome)?;
            self.name(&keyed, &finished);
            Ok(finished)
        });
        result.unwrap_or_else(|error| Outcome { error: Some(format!("{error:#}")), ..outcome })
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
            return Ok(self.outcome(keyed, Status::Cached, "up to date", record));
        }
        attempt.reason = self.reason(keyed);
        let claim = self.store.claim(keyed.key, || {
            self.observer.remark(&step.name, "waiting for another run of the same stage")
        })?;
        if let Some(record) = self.stored(keyed) {
            return Ok(self.outcome(
                keyed,
                Status::Cached,
                "made meanwhile by another run",
                record,
            ));
        }
        // Only work on a model has a use for more than one thread.
        let is_here = |wire: &Wire| self.workflow.steps[wire.step].operator.endpoint().is_none();
        let is_heavy = step.wires().any(|wire| wire.kind != Kind::TABLE && is_here(wire));
        let record = share.run(&step.stage.resources, is_heavy, || {
            self.observer.started(step, &attempt.reason);
            let start = Instant::now();
            let mut job = self.job(keyed.index, inputs, &keyed.sources, claim.scratch());
            let result = step.operator.run(&mut job);
            attempt.seconds = start.elapsed().as_secs_f64();
            result?;
            job.finish(keyed.recipe.facts.clone(), attempt.seconds)
        })?;
        self.store.put_record(keyed.key, &record)?;
        Ok(Outcome {
            seconds: attempt.seconds,
            ..self.outcome(keyed, Status::Ran, &attempt.reason, record)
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
        Job { finder, inputs, known, scratch, steps, done: Done::default(), sources, options }
    }

    fn key(&self, index: usize, inputs: &Inputs, fetch: Fetch) -> Result<Keyed<'a>> {
        let step = &self.workflow.steps[index];
        let sources = step.operator.sources(&self.finder(index, fetch))?;
        self.known.add(&sources);
        let recipe = Recipe::new(step, &sources, |wire| inputs.artifact(wire).hash());
        Ok(Keyed { index, step, sources, key: recipe.key(), recipe })
    }

    fn stored(&self, keyed: &Keyed) -> Option<Record> {
        let is_whole = |record: &Record| {
            keyed.step.outputs.iter().all(|output| record.outputs.contains_key(&*output.name))
        };
        (!self.options.force.contains(&keyed.index))
            .then(|| self.store.result(keyed.key))?
            .filter(is_whole)
    }

    fn reason(&self, keyed: &Keyed) -> String {
        let last: Option<Hash> = self.store.recall(HISTORY, self.history_name(keyed.step));
        if self.options.force.contains(&keyed.index) {
            "forced".to_owned()
        } else if last == Some(keyed.key) || self.store.record(keyed.key).is_some() {
            "its stored result is missing or damaged".to_owned()
        } else {
            last.and_then(|key| self.store.record(key))
                .map_or("not run before".to_owned(), |record| keyed.recipe.changes(&record.facts))
        }
    }

    fn outcome(&self, keyed: &Keyed, status: Status, reason: &str, record: Record) -> Outcome {
        Outcome {
            key: Some(keyed.key),
            metrics: record.metrics.clone(),
            outputs: record
                .outputs
                .keys()
                .map(|name| (name.clone(), self.store.view(&record, name)))
                .collect(),
            notes: record.notes.clone(),
            record: Some(Arc::new(record)),
            ..Outcome::new(keyed.step, status, reason)
        }
    }

    /// Notes that this is the stage's newest result. The result is good even if that fails.
    fn name(&self, keyed: &Keyed, outcome: &Outcome) {
        let (stage, history) = (&keyed.step.name, self.history_name(keyed.step));
        let pipeline =
            self.workflow.pipeline.path.file_stem().unwrap_or_default().to_string_lossy();
        let named = outcome.record.iter().try_for_each(|record| {
            if self.store.recall(HISTORY, history) != Some(keyed.key) {
                self.store.remember(HISTORY, history, &keyed.key)?;
            }
            self.store.name(&pipeline, stage, record, |hash| self.known.get(hash)?.outside())
        });
        if let Err(error) = named {
            self.observer.remark(stage, &format!("could not link it under `latest`: {error:#}"));
        }
    }

    fn history_name(&self, step: &Step) -> Hash {
        Hash::of_parts([self.identity.as_os_str().as_encoded_bytes(), step.name.as_bytes()])
    }

    fn fetch(&self) -> Fetch {
        if self.options.offline { Fetch::Offline } else { Fetch::IfMissing }
    }

    fn finder(&self, index: usize, fetch: Fetch) -> Finder<'a> {
        Finder {
            pipeline: &self.workflow.pipeline,
            step: &self.workflow.steps[index],
            store: self.store,
            observer: self.observer,
            fetch,
        }
    }
}
