//! `tunegraph lock` writes a pipeline's lock file.

use std::io::Write;
use std::path::Path;

use indexmap::IndexSet;

use crate::cli::args::{PipelineArgs, all_stages};
use crate::cli::command_error::CommandError;
use crate::cli::git::project_root;
use crate::cli::progress::ProgressPrinter;
use crate::engine::lock::{LOCK_FILE_HEADER, LockFile};
use crate::engine::{Engine, RunOptions, StageOutcome};
use crate::model::cpu_description;
use crate::ops::REGISTRY;
use crate::pipeline::layers::read_text;
use crate::store::Store;
use crate::text::{counted, quoted_few};

/// Write a lock file that records a pipeline's sources, results and metrics
///
/// The lock of exp.yaml is exp.lock, in the same folder. With both files, `tunegraph run --locked`
/// repeats the experiment from the same sources, and says whether the results match. Run the
/// pipeline first, and pass the same --set values here.
#[derive(clap::Args)]
pub struct LockArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
}

pub fn cmd_lock(args: &LockArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let path = LockFile::path_for(&args.pipeline.file);
    if path.exists() && !may_overwrite(&path) {
        return Err(CommandError::Usage(format!(
            "{} is there already, and is not tunegraph's lock file; move it, or rename the pipeline",
            path.display()
        )));
    }
    let progress = ProgressPrinter::new(&workflow);
    let options = RunOptions { needs_current_versions: true, ..args.pipeline.run_options() };
    let engine = Engine::new(&workflow, &store, &progress, options);
    let outcomes = engine.plan_with_downloads(&all_stages(&workflow));
    let root = project_root(Some(&args.pipeline.file))?;
    let lock = engine.lock(&outcomes, &root, cpu_description(), &REGISTRY)?;

    if outcomes.iter().all(|outcome| outcome.record.is_none()) && is_only_record(&path, &store) {
        return Err(CommandError::Usage(format!(
            "no stage has a result here, and {} holds results that this cache lacks; run the \
             pipeline first, or delete that file",
            path.display()
        )));
    }
    crate::atomic_file::write(&path, lock.to_yaml()?)?;

    print_summary(&progress, &lock, &outcomes);
    writeln!(std::io::stdout(), "{}", path.display())?;
    Ok(())
}

/// Returns whether the file is empty or is one of tunegraph's lock files, even a damaged one.
/// Other tools also name their files `*.lock`.
fn may_overwrite(path: &Path) -> bool {
    read_text(path).is_ok_and(|text| text.trim().is_empty() || text.contains(LOCK_FILE_HEADER))
        || LockFile::read(path).is_ok()
}

/// Returns whether the lock file at `path` names a result that `store` does not have.
fn is_only_record(path: &Path, store: &Store) -> bool {
    LockFile::read(path).is_ok_and(|lock| {
        lock.stages.values().filter_map(|stage| stage.key).any(|key| store.record(key).is_none())
    })
}

/// Says which stages the lock has no result for, and which local files it refers to.
fn print_summary(progress: &ProgressPrinter, lock: &LockFile, outcomes: &[StageOutcome]) {
    let missing: Vec<&String> = outcomes
        .iter()
        .filter(|outcome| outcome.record.is_none())
        .map(|outcome| &outcome.name)
        .collect();
    progress.print_line(&format!(
        "locked the results of {} of {}",
        outcomes.len() - missing.len(),
        counted(outcomes.len(), "stage")
    ));
    if !missing.is_empty() {
        progress.print_line(&format!(
            "no up-to-date result for {}; run the pipeline, or give the --set that the run had, \
             and lock again",
            quoted_few(missing)
        ));
    }
    let local_files: IndexSet<String> = lock
        .files()
        .filter(|(origin, _)| origin.is_local())
        .map(|(origin, _)| origin.to_string())
        .collect();
    if !local_files.is_empty() {
        progress.print_line(&format!(
            "a colleague also needs {}, which `cache push --sources` uploads",
            quoted_few(local_files)
        ));
    }
}
