//! `tunegraph cache push` uploads a pipeline's results to a remote cache.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use indexmap::IndexMap;
use indicatif::DecimalBytes;

use super::transfer::{keep_stages_with_results, require_remote, transfer_in_parallel};
use crate::cli::args::{PipelineArgs, resolve_targets};
use crate::cli::command_error::CommandError;
use crate::cli::lock_file;
use crate::cli::progress::{ProgressPrinter, WAITING_FOR_GC};
use crate::engine::{Engine, Observer, ProgressUpdate, RunOptions, StageOutcome, Workflow};
use crate::store::remote::{RemoteAddress, RemoteStore};
use crate::store::{Hash, StageRecord};
use crate::text::counted;

/// Upload a pipeline's up-to-date results to a remote cache
///
/// Pass the same --set or --locked as for the run. Anyone who can read the remote can read every row
/// of the results.
#[derive(clap::Args)]
pub struct PushArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The stages to upload, together with their dependencies [default: all]
    stages: Vec<String>,
    /// Also upload the files that the pipeline extends, and its local and downloaded source files.
    /// Files from the Hugging Face Hub are not uploaded
    #[arg(long)]
    sources: bool,
    /// Upload files even if the remote already has them, which repairs any that are damaged there.
    /// Where the remote has another result for a stage, yours becomes the one that readers get
    #[arg(long)]
    overwrite: bool,
}

/// A file that the remote should have.
struct BlobUpload<'a> {
    /// The stage under whose name the upload's progress is shown.
    stage: &'a str,
    /// The path of a source file. It is `None` for an output, which is read from the cache.
    source_path: Option<PathBuf>,
}

/// The files to upload, by the hash of their content.
type BlobUploads<'a> = IndexMap<Hash, BlobUpload<'a>>;

/// What a push sent, leaving out whatever the remote already had.
struct PushTotals {
    results: usize,
    files: usize,
    bytes: u64,
}

pub fn cmd_push(args: &PushArgs) -> Result<(), CommandError> {
    let address = require_remote(&args.pipeline)?;
    if address.is_read_only() {
        return Err(CommandError::Usage(format!(
            "{address} can only be read; push to the folder or the bucket that it serves"
        )));
    }
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let progress = ProgressPrinter::new(&workflow);
    let targets = resolve_targets(&workflow, &args.stages)?;
    let _gc_guard = store.lock_shared(|| progress.print_line(WAITING_FOR_GC));
    let engine = Engine::new(&workflow, &store, &progress, RunOptions::default());
    lock_file::ensure_no_drift(&engine, &targets)?;
    let advice = "run the pipeline, or give the --set or --locked that the run had";
    let outcomes = keep_stages_with_results(engine.plan(&targets), &progress, advice)?;

    let temp_dir = tempfile::tempdir()?;
    let mut blobs = output_blobs(&outcomes);
    if args.sources {
        blobs.extend(source_blobs(&workflow, &engine, targets, temp_dir.path())?);
    }
    let sent = upload(address, &engine, &progress, blobs, &outcomes, args.overwrite)
        .with_context(|| format!("could not push to {address}"))?;

    let mut summary = format!(
        "pushed {} and {} ({}) to {address}",
        counted(sent.results, "result"),
        counted(sent.files, "file"),
        DecimalBytes(sent.bytes)
    );
    if sent.results < outcomes.len() {
        summary += &format!("; {} there already", outcomes.len() - sent.results);
    }
    writeln!(std::io::stdout(), "{summary}")?;
    Ok(())
}

fn output_blobs(outcomes: &[StageOutcome]) -> BlobUploads<'_> {
    let mut blobs = BlobUploads::new();
    for outcome in outcomes {
        for hash in outcome.record.iter().flat_map(|record| record.blobs()) {
            blobs.insert(hash, BlobUpload { stage: &outcome.name, source_path: None });
        }
    }
    blobs
}

/// Returns the files that the pipeline extends, and the sources that `targets` need. The former are
/// written to `temp_dir`, because their hash is that of the decoded text and not of the file.
fn source_blobs<'a>(
    workflow: &'a Workflow,
    engine: &Engine,
    targets: Vec<usize>,
    temp_dir: &Path,
) -> Result<BlobUploads<'a>> {
    let mut blobs = BlobUploads::new();
    for parent in workflow.pipeline.layers.parents() {
        let hash = Hash::of_bytes(parent.text.as_bytes());
        let path = temp_dir.join(hash.to_string());
        fs_err::write(&path, &parent.text)?;
        blobs.insert(hash, BlobUpload { stage: "extends", source_path: Some(path) });
    }
    for index in workflow.graph.topological_order(targets) {
        let stage = &workflow.stages[index].name;
        for (hash, path) in engine.non_hub_sources(index)? {
            blobs.insert(hash, BlobUpload { stage, source_path: Some(path) });
        }
    }
    Ok(blobs)
}

/// Uploads the blobs and then the records, so that a reader never finds a record without its files.
fn upload(
    address: &RemoteAddress,
    engine: &Engine,
    progress: &ProgressPrinter,
    blobs: BlobUploads,
    outcomes: &[StageOutcome],
    overwrite: bool,
) -> Result<PushTotals> {
    if let RemoteAddress::Folder(folder) = address {
        fs_err::create_dir_all(folder)?;
    }
    let remote = RemoteStore::open(address)?;
    let blobs: Vec<(Hash, BlobUpload)> = blobs.into_iter().collect();
    let sizes = transfer_in_parallel(&blobs, |(hash, blob)| {
        upload_blob(&remote, engine, progress, *hash, blob, overwrite)
    })?;
    Ok(PushTotals {
        results: upload_records(&remote, progress, outcomes, overwrite)?,
        files: sizes.iter().flatten().count(),
        bytes: sizes.iter().flatten().sum(),
    })
}

/// Uploads one blob and returns its size, or returns `None` if the remote already has it.
fn upload_blob(
    remote: &RemoteStore,
    engine: &Engine,
    progress: &ProgressPrinter,
    hash: Hash,
    blob: &BlobUpload,
    overwrite: bool,
) -> Result<Option<u64>> {
    let stage = blob.stage;
    let remote_size = remote.blob_size(hash)?.filter(|_| !overwrite);
    let path = match blob.source_path.clone().or_else(|| engine.remote_cache.local_blob(hash)) {
        Some(path) => path,
        None if remote_size.is_some() => return Ok(None),
        // The result came from another remote, and this file of it has not been fetched yet.
        None => engine
            .remote_cache
            .fetch_blob(stage, hash)
            .map_err(anyhow::Error::msg)
            .with_context(|| format!("a file of `{stage}` is not here"))?,
    };
    let size = fs_err::metadata(&path)?.len();
    if remote_size == Some(size) {
        return Ok(None);
    }
    remote.put_blob(hash, &path, &|done, total| {
        progress.progress(stage, ProgressUpdate::bytes(done, total))
    })?;
    progress.clear_stage(stage);
    Ok(Some(size))
}

/// Uploads each distinct record, and returns the number of stages whose record the remote lacked.
fn upload_records(
    remote: &RemoteStore,
    progress: &ProgressPrinter,
    outcomes: &[StageOutcome],
    overwrite: bool,
) -> Result<usize> {
    let by_key: IndexMap<Hash, &StageRecord> =
        outcomes.iter().filter_map(|outcome| outcome.key.zip(outcome.record.as_deref())).collect();
    let records: Vec<(Hash, &StageRecord)> = by_key.into_iter().collect();
    let new_keys = transfer_in_parallel(&records, |&(key, record)| {
        let upload = remote.put_record(key, record, overwrite)?;
        for outcome in
            outcomes.iter().filter(|outcome| upload.is_shadowed && outcome.key == Some(key))
        {
            let message = "the remote has another result for it, which readers without your lock \
                           file get; --overwrite replaces it";
            progress.warn(&outcome.name, message);
        }
        Ok(upload.is_new.then_some(key))
    })?;
    Ok(outcomes.iter().filter(|outcome| new_keys.contains(&outcome.key)).count())
}
