//! What an operator sees while it runs: its inputs, and places for its outputs, metrics and notes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use indexmap::IndexMap;

use super::inputs::{InputEdge, InputEdges, InputRecords};
use super::spec::{ArtifactKind, OutputPort};
use crate::engine::observer::ProgressUpdate;
use crate::engine::options::RunOptions;
use crate::engine::source::{Source, SourceResolver};
use crate::random::Seed;
use crate::services::endpoint::Endpoint;
use crate::services::requests::{RequestContext, RequestTally};
use crate::store::partial::SavedProgress;
use crate::store::{Artifact, KeyFacts, Metrics, StageRecord, StoredFile};
use crate::table::rewrite::{RowEdit, StoredRow};
use crate::table::{Row, RowNotes, Table, TableWriter};
use crate::text::{command_line, counted};

/// The name of the only file in a table artifact.
pub const ROWS_FILE: &str = "rows.jsonl";

/// One execution of a stage, and the argument of `Operator::run`. Outputs are written to a scratch
/// folder, and enter the store only if the operator succeeds.
pub struct Job<'a> {
    /// The files that `Operator::sources` declared.
    pub sources: &'a [Source],
    /// The device that models run on.
    pub device: &'a str,
    /// Where unfinished work is saved, or `None` if this job saves nothing.
    pub(in crate::engine) partial: Option<&'a SavedProgress>,
    pub(super) options: &'a RunOptions,
    pub(super) scratch: &'a Path,
    /// The number of result logs that have been opened.
    pub(super) result_log_count: AtomicUsize,
    /// Whether the job is inside `Job::unlogged`.
    pub(super) is_unlogged: AtomicBool,
    pub(super) stage: JobStage<'a>,
    inputs: &'a InputRecords,
    resolver: SourceResolver<'a>,
    /// For each output, the files that it takes from an input or a source without copying them.
    reused_files: BTreeMap<String, BTreeMap<String, StoredFile>>,
    metrics: Metrics,
    notes: Mutex<Vec<String>>,
    requests: Mutex<RequestTally>,
}

/// What a `Job` needs to know about its stage.
pub struct JobStage<'a> {
    pub name: &'a str,
    pub op: &'static str,
    /// The stage's seed, if it is part of the key.
    pub seed: Option<u64>,
    pub inputs: &'a InputEdges,
    pub outputs: &'a [OutputPort],
    /// The service behind each input that has one.
    pub input_endpoints: BTreeMap<&'static str, Endpoint>,
}

// Reading inputs and sources.
impl<'a> Job<'a> {
    /// Returns the stage's seed, narrowed to `purpose`.
    pub fn seed(&self, purpose: &str) -> Result<Seed> {
        let op = self.stage.op;
        let seed = self
            .stage
            .seed
            .with_context(|| format!("`{op}` uses a seed that is not in its key"))?;
        Ok(Seed::new(seed).derive(purpose))
    }

    /// Returns whether any stage feeds `input`.
    pub fn has_input(&self, input: &str) -> bool {
        !self.edges(input).is_empty()
    }

    pub fn table(&self, input: &str) -> Result<Table> {
        self.tables(input).pop().with_context(|| format!("the input `{input}` is not given"))
    }

    /// Returns every table that feeds `input`.
    pub fn tables(&self, input: &str) -> Vec<Table> {
        let table_of = |edge: &InputEdge| {
            let rows = self.inputs.artifact(edge).files.get(ROWS_FILE)?;
            Some(Table { name: edge.name.clone(), path: self.resolver.store.blob_path(rows.hash) })
        };
        self.edges(input).iter().filter_map(table_of).collect()
    }

    /// Returns the edges that feed `input`, each with the metrics of its stage. The operator may use
    /// only the metric that `Operator::reads_metric` names, since no other is part of the key.
    pub fn input_edges(&self, input: &str) -> Vec<(&'a InputEdge, &'a Metrics)> {
        self.edges(input).iter().map(|edge| (edge, self.inputs.metrics(edge))).collect()
    }

    /// Returns the path at which each file of `input` can be read.
    pub fn files(&self, input: &str) -> Result<BTreeMap<String, PathBuf>> {
        self.resolver.locate_artifact(self.artifact(input)?)
    }

    /// Returns the path at which `source` can be read.
    pub fn locate(&self, source: &Source) -> Result<PathBuf> {
        self.resolver.locate(source)
    }

    /// Returns the service behind `input`, if it is one. The stored result does not hold its address.
    pub fn endpoint_of(&self, input: &str) -> Option<Endpoint> {
        self.stage.input_endpoints.get(input).cloned()
    }

    /// Returns what is needed to call a service: permissions, the reply cache and a progress callback.
    pub fn request_context(&self) -> RequestContext<'_> {
        RequestContext {
            allowed_hosts: &self.options.allowed_hosts,
            is_offline: self.options.offline,
            reply_cache: self.resolver.store,
            tally: &self.requests,
            on_wait: Box::new(|message| self.info(message)),
            on_progress: Box::new(|done, total, detail| {
                self.progress(done, total, "replies", detail)
            }),
        }
    }

    /// Returns the folder of the pipeline file that sets `parameter`.
    pub fn pipeline_folder(&self, parameter: &str) -> &Path {
        self.resolver.pipeline_folder(parameter)
    }

    /// Fails unless the user has allowed programs, and the stage's sources are here as they were hashed.
    pub fn ensure_may_start(&self, command: &[String]) -> Result<()> {
        let command = command_line(command);
        ensure!(
            self.options.allow_commands,
            "it has to run {command}; if you trust that program, add --allow-commands"
        );
        for source in self.sources {
            ensure!(
                !source.is_absent(),
                "{command} needs {}, which is not here; put it back, or restore it with \
                 `cache pull --locked --sources`",
                source.label()
            );
        }
        self.verify_sources()
    }

    fn edges(&self, input: &str) -> &'a [InputEdge] {
        self.stage.inputs.get(input).map_or(&[], Vec::as_slice)
    }

    fn artifact(&self, input: &str) -> Result<&'a Artifact> {
        let edge = self.edges(input).first();
        let edge = edge.with_context(|| format!("the input `{input}` is not given"))?;
        Ok(self.inputs.artifact(edge))
    }
}

// Writing outputs.
impl Job<'_> {
    /// Creates the folder of `output`. Every file that is written there becomes part of the output.
    pub fn output_folder(&self, output: &str) -> Result<PathBuf> {
        let folder = self.scratch.join(output);
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// Opens the table `output`, to be written row by row.
    pub fn table_writer(&self, output: &str) -> Result<TableWriter> {
        TableWriter::create(&self.output_folder(output)?.join(ROWS_FILE))
    }

    /// Writes a table and returns its number of rows. For the main output, that becomes the metric `rows`.
    pub fn write(
        &mut self,
        output: &str,
        rows: impl IntoIterator<Item = Result<Row>>,
    ) -> Result<usize> {
        let mut writer = self.table_writer(output)?;
        for row in rows {
            writer.write(&row?)?;
        }
        self.finish_table(output, writer)
    }

    /// Does what `write` does, with the rows that `Table::rewrite` makes of `table`.
    pub fn rewrite(
        &mut self,
        output: &str,
        table: &Table,
        edit: impl Fn(StoredRow) -> Result<RowEdit> + Sync,
    ) -> Result<usize> {
        let mut writer = self.table_writer(output)?;
        table.rewrite(&mut writer, edit)?;
        self.finish_table(output, writer)
    }

    fn finish_table(&mut self, output: &str, writer: TableWriter) -> Result<usize> {
        let count = writer.finish()?;
        if self.stage.outputs[0].name == output {
            self.record_metric("rows", count as f64);
        }
        Ok(count)
    }

    /// Makes `output` the same artifact that `edge` carries.
    pub fn forward_input(&mut self, output: &str, edge: &InputEdge) {
        self.reused_files.insert(output.to_owned(), self.inputs.artifact(edge).files.clone());
    }

    /// Makes a source part of `output` by its hash, without copying it.
    pub fn add_source(&mut self, output: &str, source: &Source) {
        let file = StoredFile { hash: source.hash, external: true };
        self.reused_files.entry(output.to_owned()).or_default().insert(source.name.clone(), file);
    }

    /// Adds to `output` the files of `input` whose names `keep` accepts. A file that the operator
    /// writes under the same name takes precedence.
    pub fn inherit_files(
        &mut self,
        output: &str,
        input: &str,
        keep: impl Fn(&str) -> bool,
    ) -> Result<()> {
        let kept = self.artifact(input)?.files.iter().filter(|(name, _)| keep(name));
        let reused = self.reused_files.entry(output.to_owned()).or_default();
        reused.extend(kept.map(|(name, file)| (name.clone(), *file)));
        Ok(())
    }
}

// Reporting metrics, notes and progress.
impl Job<'_> {
    /// Records a metric. A value that is not finite, such as the mean of no rows, is left out.
    pub fn record_metric(&mut self, name: impl Into<String>, value: f64) {
        if value.is_finite() {
            self.metrics.insert(name.into(), value);
        }
    }

    /// Records the metrics `tokens` and `tokens_per_second`.
    pub fn record_tokens(&mut self, tokens: usize, per_second: f64) {
        self.record_metric("tokens", tokens as f64);
        self.record_metric("tokens_per_second", per_second);
    }

    /// Records the metric `dropped`. If any rows were dropped, it adds a note in which `which` describes them.
    pub fn record_dropped(&mut self, rows: usize, which: &str) {
        self.record_metric("dropped", rows as f64);
        if rows > 0 {
            self.note(format!("{} {which} left out", counted(rows, "row")));
        }
    }

    /// Adds a note for the user. It is stored with the result, and shown whenever that is used.
    pub fn note(&self, text: impl Into<String>) {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner).push(text.into());
    }

    /// Adds a note for each remark in `rows`.
    pub fn note_rows(&self, rows: RowNotes) {
        rows.into_notes().for_each(|note| self.note(note));
    }

    /// Shows the user a message now, without storing it.
    pub fn info(&self, text: &str) {
        self.resolver.observer.info(self.stage.name, text);
    }

    pub fn progress(&self, done: usize, total: usize, unit: &str, detail: &str) {
        if self.is_unlogged.load(Ordering::Relaxed) {
            return;
        }
        let update = ProgressUpdate { done: done as u64, total: Some(total as u64), unit, detail };
        self.resolver.observer.progress(self.stage.name, update);
    }

    /// Reports that unfinished work could not be saved. That is no reason to fail the stage, which
    /// would lose the work for certain.
    pub(super) fn report_save_failure(&self, error: &anyhow::Error) {
        self.info(&format!("could not save its progress, and continues anyway: {error:#}"));
    }
}

// The engine's side: starting a job, and storing its result.
impl<'a> Job<'a> {
    pub(in crate::engine) fn new(
        stage: JobStage<'a>,
        inputs: &'a InputRecords,
        sources: &'a [Source],
        resolver: SourceResolver<'a>,
        scratch: &'a Path,
        options: &'a RunOptions,
    ) -> Self {
        Self {
            sources,
            device: &options.device,
            partial: None,
            options,
            scratch,
            result_log_count: AtomicUsize::new(0),
            is_unlogged: AtomicBool::new(false),
            stage,
            inputs,
            resolver,
            reused_files: BTreeMap::new(),
            metrics: Metrics::new(),
            notes: Mutex::default(),
            requests: Mutex::default(),
        }
    }

    /// Fails if a file that the stage reads has changed since it was hashed for the key.
    pub(super) fn verify_sources(&self) -> Result<()> {
        let edges = self.stage.inputs.values().flatten();
        let input_files = edges.flat_map(|edge| self.inputs.artifact(edge).files.values());
        for file in input_files.filter(|file| file.external) {
            if let Some(source) = self.resolver.known_sources.get(file.hash) {
                source.verify_unchanged()?;
            }
        }
        self.sources.iter().try_for_each(Source::verify_unchanged)
    }

    /// Moves the outputs into the store, and returns the record of the result.
    pub(in crate::engine) fn finish(
        mut self,
        facts: KeyFacts,
        seconds: f64,
    ) -> Result<StageRecord> {
        self.verify_sources()?;
        let mut outputs = IndexMap::new();
        for output in self.stage.outputs {
            outputs.insert(output.name.to_string(), self.store_output(output)?);
        }
        let requests = self.requests.into_inner().unwrap_or_else(PoisonError::into_inner);
        if requests.sent > 0 {
            self.metrics.insert("requests".to_owned(), requests.sent as f64);
        }
        let mut notes = self.notes.into_inner().unwrap_or_else(PoisonError::into_inner);
        notes.extend(requests.notes());
        Ok(StageRecord {
            op: self.stage.op.to_owned(),
            facts,
            outputs,
            metrics: self.metrics,
            notes,
            seconds,
        })
    }

    fn store_output(&mut self, output: &OutputPort) -> Result<Artifact> {
        let mut files = self.reused_files.remove(&*output.name).unwrap_or_default();
        let written: Vec<_> =
            fs_err::read_dir(self.output_folder(&output.name)?)?.collect::<Result<_, _>>()?;
        for entry in written {
            let hash = self.resolver.store.put_blob(&entry.path())?;
            let name = entry.file_name().to_string_lossy().into_owned();
            files.insert(name, StoredFile { hash, external: false });
        }
        // A file that is reused from an input may still be only on a remote.
        for file in files.values().filter(|file| !file.external) {
            self.resolver.remote_cache.require_blob(self.stage.name, file.hash)?;
        }
        let is_complete = if output.kind == ArtifactKind::TABLE {
            files.contains_key(ROWS_FILE)
        } else {
            !files.is_empty()
        };
        ensure!(is_complete, "the operator did not write its output `{}`", output.name);
        Ok(Artifact { kind: output.kind.0.to_owned(), files })
    }
}
