//! `tunegraph cache pull` downloads a pipeline's results from a remote cache.

use std::io::Write;
use std::path::{Component, Path};
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::transfer::{keep_stages_with_results, require_remote, transfer_in_parallel};
use crate::cli::args::{PipelineArgs, resolve_targets};
use crate::cli::command_error::CommandError;
use crate::cli::progress::{ProgressPrinter, WAITING_FOR_GC};
use crate::cli::terminal::printable;
use crate::cli::{history, lock_file};
use crate::engine::lock::{ActiveLock, PortableOrigin};
use crate::engine::{Engine, StageOutcome, Workflow};
use crate::text::{counted, quoted_few};

/// Download a pipeline's results from a remote cache, so that they can be used offline
///
/// `tunegraph run --remote` fetches only the files that it needs, whereas this fetches all of them.
#[derive(clap::Args)]
pub struct PullArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The stages to download, together with their dependencies [default: all]
    stages: Vec<String>,
    /// Also restore the local source files that the lock file lists and this machine lacks. Needs
    /// --locked
    #[arg(long, requires = "locked")]
    sources: bool,
}

pub fn cmd_pull(args: &PullArgs) -> Result<(), CommandError> {
    let address = require_remote(&args.pipeline)?;
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let progress = ProgressPrinter::new(&workflow);
    let targets = resolve_targets(&workflow, &args.stages)?;
    let _gc_guard = store.lock_shared(|| progress.print_line(WAITING_FOR_GC));
    let engine = Engine::new(&workflow, &store, &progress, args.pipeline.run_options());
    lock_file::ensure_no_drift(&engine, &targets)?;
    args.pipeline.adopt_lock(&engine, &store);

    let start = Instant::now();
    let outcomes = engine.plan_with_downloads(&targets);
    if let Some(reason) = engine.remote_cache.primary_failure() {
        return Err(anyhow!("could not pull from {address}: {reason}").into());
    }
    let advice = "the remote has none, so give the --set or --locked that was pushed";
    let outcomes = keep_stages_with_results(outcomes, &progress, advice)?;
    let incomplete = download_results(&workflow, &engine, &progress, &outcomes)?;

    // A pull is recorded as a run, so that `cache gc` knows which pipeline uses these results.
    let header = history::run_header(&args.pipeline.file, &workflow, &store, &args.stages);
    let mut journal = store.begin_run(&header);
    for outcome in &outcomes {
        if let Some(index) = workflow.index_of(&outcome.name) {
            journal.append(&engine.journal_entry(index, outcome));
        }
    }
    journal.finish(start.elapsed().as_secs_f64())?;
    if !incomplete.is_empty() {
        return Err(CommandError::Failed(anyhow!(
            "could not pull {} whole; `tunegraph run` makes what is missing",
            quoted_few(incomplete)
        )));
    }

    if args.sources
        && let Some(locked) = &workflow.lock
    {
        restore_sources(locked, &engine, &progress)?;
        // The restored files must no longer be recorded as missing.
        args.pipeline.adopt_lock(&engine, &store);
    }
    let fetched = outcomes.iter().filter(|outcome| outcome.remote).count();
    let mut summary = format!("pulled {} from {address}", counted(fetched, "result"));
    if fetched < outcomes.len() {
        summary += &format!("; {} here already", outcomes.len() - fetched);
    }
    writeln!(std::io::stdout(), "{summary}")?;
    Ok(())
}

/// Fetches and stores the files of each result. Returns the names of the stages for which some file
/// could not be fetched.
fn download_results(
    workflow: &Workflow,
    engine: &Engine,
    progress: &ProgressPrinter,
    outcomes: &[StageOutcome],
) -> Result<Vec<String>> {
    let incomplete = transfer_in_parallel(outcomes, |outcome| {
        let is_complete = engine.fetch_outputs(outcome).is_ok();
        progress.clear_stage(&outcome.name);
        if !is_complete {
            return Ok(Some(outcome.name.clone()));
        }
        if let Some(stage) = workflow.stage_named(&outcome.name) {
            engine.save_remote_result(&mut outcome.clone())?;
            engine.mark_latest(stage, outcome);
        }
        Ok(None)
    })?;
    Ok(incomplete.into_iter().flatten().collect())
}

/// Fetches the lock's local files that are missing, and puts them in place. A lock from someone else
/// may name any path, so only new, non-hidden files below the pipeline's folder are written.
fn restore_sources(locked: &ActiveLock, engine: &Engine, progress: &ProgressPrinter) -> Result<()> {
    for (origin, hash) in locked.file.files() {
        let destination = match origin {
            PortableOrigin::File { file } if locked.local_path(file).symlink_metadata().is_ok() => {
                continue;
            }
            PortableOrigin::File { file } => {
                is_safe_relative_path(file).then(|| locked.local_path(file))
            }
            PortableOrigin::Outside { .. } => None,
            PortableOrigin::Hub { .. } | PortableOrigin::Url { .. } => continue,
        };
        let blob = engine.remote_cache.fetch_blob("", hash).map_err(|reason| {
            anyhow!(
                "{origin} cannot be fetched: {reason}; have it pushed with `cache push --sources`"
            )
        })?;
        let Some(destination) = destination else {
            progress.print_line(&printable(&format!(
                "{origin} does not belong below the pipeline's folder, and stays in the cache as {}",
                blob.display()
            )));
            continue;
        };
        fs_err::create_dir_all(destination.with_file_name(""))?;
        let mut temp_file = crate::atomic_file::create_beside(&destination)?;
        std::io::copy(&mut fs_err::File::open(blob)?, &mut temp_file)?;
        temp_file.persist_noclobber(&destination)?;
        progress.print_line(&printable(&format!("wrote {}", destination.display())));
    }
    Ok(())
}

/// Returns whether the path is relative, and has no `..` and no hidden component.
fn is_safe_relative_path(path: &Path) -> bool {
    path.components().all(|component| match component {
        Component::Normal(name) => !name.as_encoded_bytes().starts_with(b"."),
        _ => false,
    })
}
