//! What an operator sees while it runs: its inputs, and places for its outputs.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicUsize;

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;
use serde_json::Value;

use super::execute::Inputs;
use super::sources::Known;
use super::{
    ArtifactKind, InputEdge, ProgressUpdate, ResolvedStage, RunOptions, Source, SourceResolver,
};
use crate::random::Seed;
use crate::services::endpoint::Endpoint;
use crate::services::requests::{Replies, RequestContext};
use crate::store::partial::Partial;
use crate::store::{Artifact, Facts, Hash, Metrics, Record, Store, StoredFile};
use crate::table::{Row, Table, TableWriter};

/// The one file of a table.
pub const ROWS: &str = "rows.jsonl";
const REPLIES: &str = "replies";

pub struct Job<'a> {
    pub(super) finder: SourceResolver<'a>,
    pub(super) inputs: &'a Inputs,
    pub(super) known: &'a Known,
    pub(super) scratch: &'a Path,
    /// `None` where nothing is kept.
    pub(super) partial: Option<&'a Partial>,
    pub(super) steps: &'a [ResolvedStage],
    pub(super) done: Done,
    pub sources: &'a [Source],
    pub device: &'a str,
    pub options: &'a RunOptions,
}

#[derive(Default)]
pub(super) struct Done {
    /// For each output, the files that it has without their being written anew.
    kept: BTreeMap<String, BTreeMap<String, StoredFile>>,
    metrics: Metrics,
    notes: Vec<String>,
    requests: AtomicUsize,
    pub ledgers: AtomicUsize,
}

impl Replies for Store {
    fn get(&self, request: [&str; 3]) -> Option<Value> {
        self.recall(REPLIES, Hash::of_parts(request))
    }

    fn put(&self, request: [&str; 3], reply: &Value) -> Result<()> {
        self.preserve(REPLIES, Hash::of_parts(request), reply)
    }
}

impl SourceResolver<'_> {
    /// Where each of an artifact's files can be read.
    pub(super) fn open(
        &self,
        artifact: &Artifact,
        known: &Known,
    ) -> Result<BTreeMap<String, PathBuf>> {
        let locate = |name: &str, file: &StoredFile| match file.external {
            true => self.locate(&known.get(file.hash).with_context(|| {
                format!("no stage before this one loads the {name} that this result was made with")
            })?),
            false => self.supply.blob(&self.step.name, file.hash),
        };
        artifact.files.iter().map(|(name, file)| Ok((name.clone(), locate(name, file)?))).collect()
    }
}

impl<'a> Job<'a> {
    /// The stage's seed, narrowed to `purpose`.
    pub fn seed(&self, purpose: &str) -> Result<Seed> {
        let step = self.finder.step;
        ensure!(
            step.operator.uses_seed(),
            "`{}` uses a seed that is not in its key",
            step.definition.spec.name
        );
        Ok(Seed::new(step.stage.seed).derive(purpose))
    }

    pub fn has(&self, input: &str) -> bool {
        self.artifacts(input).next().is_some()
    }

    pub fn table(&self, input: &str) -> Result<Table> {
        self.tables(input).pop().with_context(|| format!("the input `{input}` is not given"))
    }

    pub fn tables(&self, input: &str) -> Vec<Table> {
        let table = |(name, artifact): (&str, &Artifact)| {
            Some(Table {
                name: name.to_owned(),
                path: self.finder.store.blob(artifact.files.get(ROWS)?.hash),
            })
        };
        self.artifacts(input).filter_map(table).collect()
    }

    /// What feeds `input`, each with the metrics of its stage. Only those of `reads_metric` may be used.
    pub fn input_edges(&self, input: &str) -> Vec<(&'a InputEdge, &'a Metrics)> {
        let wires = self.finder.step.inputs.get(input).into_iter().flatten();
        wires.map(|wire| (wire, self.inputs.metrics(wire))).collect()
    }

    /// Makes `output` the very result that `wire` carries.
    pub fn forward_input(&mut self, output: &str, wire: &InputEdge) {
        self.done.kept.insert(output.to_owned(), self.inputs.artifact(wire).files.clone());
    }

    /// Where each file of an input can be read.
    pub fn files(&self, input: &str) -> Result<BTreeMap<String, PathBuf>> {
        self.finder.open(self.artifact(input)?, self.known)
    }

    /// The service behind an input, if it is one. A stored result does not hold its address.
    pub fn endpoint_of(&self, input: &str) -> Option<Endpoint> {
        self.steps[self.finder.step.inputs.get(input)?.first()?.stage].operator.endpoint()
    }

    pub fn request_context(&self) -> RequestContext<'_> {
        RequestContext {
            allowed_hosts: &self.options.allowed_hosts,
            is_offline: self.options.offline,
            replies: self.finder.store,
            asked: &self.done.requests,
            report: Box::new(|done, total, trouble| self.progress(done, total, "replies", trouble)),
        }
    }

    pub fn locate(&self, source: &Source) -> Result<PathBuf> {
        self.finder.locate(source)
    }

    /// Every file that is written in this folder becomes part of `output`.
    pub fn folder(&self, output: &str) -> Result<PathBuf> {
        let folder = self.scratch.join(output);
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    pub fn writer(&self, output: &str) -> Result<TableWriter> {
        TableWriter::create(&self.folder(output)?.join(ROWS))
    }

    /// Writes a table. For the main output, its number of rows becomes the metric `rows`.
    pub fn write(
        &mut self,
        output: &str,
        rows: impl IntoIterator<Item = Result<Row>>,
    ) -> Result<usize> {
        let mut writer = self.writer(output)?;
        rows.into_iter().try_for_each(|row| writer.write(&row?))?;
        let count = writer.finish()?;
        if self.finder.step.outputs[0].name == output {
            self.metric("rows", count as f64);
        }
        Ok(count)
    }

    /// Makes a source part of `output` by its hash, without copying it.
    pub fn add_source(&mut self, output: &str, source: &Source) {
        let file = StoredFile { hash: source.hash, external: true };
        self.done.kept.entry(output.to_owned()).or_default().insert(source.name.clone(), file);
    }

    /// Passes on those of an input's files that `keep` accepts, unless `output` has its own by that name.
    pub fn inherit(
        &mut self,
        output: &str,
        input: &str,
        keep: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let files = self.artifact(input)?.files.iter().filter(|(name, _)| keep(name));
        self.done
            .kept
            .entry(output.to_owned())
            .or_default()
            .extend(files.map(|(name, file)| (name.clone(), *file)));
        Ok(())
    }

    /// A value that is not a number, such as the mean of no rows, is left out.
    pub fn metric(&mut self, name: impl Into<String>, value: f64) {
        self.done.metrics.extend(value.is_finite().then(|| (name.into(), value)));
    }

    pub fn tokens(&mut self, tokens: usize, per_second: f64) {
        self.metric("tokens", tokens as f64);
        self.metric("tokens_per_second", per_second);
    }

    /// The metric `dropped`, and a note if any rows were.
    pub fn dropped(&mut self, rows: usize, which: &str) {
        self.metric("dropped", rows as f64);
        if rows > 0 {
            self.note(format!("{} {which} left out", crate::text::counted(rows, "row")));
        }
    }

    /// Something that the user should know. It is kept with the result.
    pub fn note(&mut self, text: impl Into<String>) {
        self.done.notes.push(text.into());
    }

    /// Something worth saying now. It is not kept.
    pub fn info(&self, text: &str) {
        self.finder.observer.info(&self.finder.step.name, text);
    }

    pub fn progress(&self, done: usize, total: usize, unit: &str, detail: &str) {
        let advance = ProgressUpdate { done: done as u64, total: Some(total as u64), unit, detail };
        self.finder.observer.progress(&self.finder.step.name, advance);
    }

    fn artifacts(&self, input: &str) -> impl Iterator<Item = (&'a str, &'a Artifact)> + use<'a> {
        let (inputs, wires) = (self.inputs, self.finder.step.inputs.get(input));
        wires.into_iter().flatten().map(move |wire| (wire.name.as_str(), inputs.artifact(wire)))
    }

    fn artifact(&self, input: &str) -> Result<&'a Artifact> {
        Ok(self
            .artifacts(input)
            .next()
            .with_context(|| format!("the input `{input}` is not given"))?
            .1)
    }

    /// Fails if a file that the stage reads is no longer what its key says.
    pub(super) fn verify_sources(&self) -> Result<()> {
        let files =
            self.finder.step.wires().flat_map(|wire| self.inputs.artifact(wire).files.values());
        let read = files.filter(|file| file.external).filter_map(|file| self.known.get(file.hash));
        read.chain(self.sources.iter().cloned()).try_for_each(|source| source.verify())
    }

    /// Moves what was written into the store.
    pub(super) fn finish(mut self, facts: Facts, seconds: f64) -> Result<Record> {
        let step = self.finder.step;
        self.verify_sources()?;
        let mut outputs = IndexMap::new();
        for output in &step.outputs {
            let mut files = self.done.kept.remove(&*output.name).unwrap_or_default();
            for entry in
                fs_err::read_dir(self.folder(&output.name)?)?.collect::<Result<Vec<_>, _>>()?
            {
                let file = StoredFile {
                    hash: self.finder.store.put_blob(&entry.path())?,
                    external: false,
                };
                files.insert(entry.file_name().to_string_lossy().into_owned(), file);
            }
            for file in files.values().filter(|file| !file.external) {
                self.finder.supply.blob(&step.name, file.hash)?;
            }
            let is_whole = if output.kind == ArtifactKind::TABLE {
                files.contains_key(ROWS)
            } else {
                !files.is_empty()
            };
            ensure!(is_whole, "the operator did not write its output `{}`", output.name);
            outputs.insert(
                output.name.to_string(),
                Artifact { kind: output.kind.0.to_owned(), files },
            );
        }
        let Done { mut metrics, notes, requests, .. } = self.done;
        let requests = Some(requests.into_inner()).filter(|&count| count > 0);
        metrics.extend(requests.map(|count| ("requests".to_owned(), count as f64)));
        Ok(Record {
            op: step.definition.spec.name.to_owned(),
            facts,
            outputs,
            metrics,
            notes,
            seconds,
        })
    }
}
