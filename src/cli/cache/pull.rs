use std::io::Write;
use std::path::{Component, Path};
use std::time::Instant;

use anyhow::{Result, anyhow};

use super::{remote, transfer, with_results};
use crate::cli::display::printable;
use crate::cli::failure::Failure;
use crate::cli::locked;
use crate::cli::progress::Progress;
use crate::cli::project::{Project, targets};
use crate::engine::Engine;
use crate::engine::lock::{Locked, Whence};
use crate::text::{counted, quoted_few};

/// Copy all of a pipeline's results from a remote, to have them with no network
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// The stages, with all that they need [default: all]
    stages: Vec<String>,
    /// Also put in place the local files that the lock lists and this machine lacks
    #[arg(long, requires = "locked")]
    sources: bool,
}

pub fn pull(Arguments { project, stages, sources }: Arguments) -> Result<(), Failure> {
    let (address, workflow, store) = (remote(&project)?, project.workflow()?, project.store()?);
    let (progress, targets) = (Progress::new(&workflow), targets(&workflow, &stages)?);
    let _attending = store.attend(|| progress.say("waiting for `tunegraph cache gc` to end"));
    let engine = Engine::new(&workflow, &store, &progress, project.options());
    locked::refuse_drift(&engine, &targets)?;
    locked::adopt(&engine, &store, &project);
    let start = Instant::now();
    let outcomes = engine.look_up(&targets);
    if let Some(why) = engine.supply.failure() {
        return Err(anyhow!("could not pull from {address}: {why}").into());
    }
    let outcomes = with_results(
        outcomes,
        &progress,
        "the remote has none, so give the --set or --locked that was pushed",
    )?;
    let lost = transfer(&outcomes, |outcome| {
        let is_whole = engine.bring(outcome).is_ok();
        progress.end_work(&outcome.name);
        if let Some(step) = workflow.stage_named(&outcome.name).filter(|_| is_whole) {
            engine.settle(&mut outcome.clone())?;
            engine.name(step, outcome);
        }
        Ok((!is_whole).then(|| outcome.name.clone()))
    })?;
    // From the record `cache gc` knows whose results these are.
    let mut journal = store.begin_run(&project.start(&workflow, &store, &stages));
    for outcome in &outcomes {
        workflow
            .pipeline
            .stages
            .get_index_of(&outcome.name)
            .into_iter()
            .for_each(|index| journal.add(&engine.entry(index, outcome)));
    }
    journal.end(start.elapsed().as_secs_f64())?;
    let (lost, fetched) = (
        Vec::from_iter(lost.into_iter().flatten()),
        outcomes.iter().filter(|outcome| outcome.remote).count(),
    );
    if !lost.is_empty() {
        return Err(anyhow!(
            "could not pull {} whole; `tunegraph run` makes what is missing",
            quoted_few(lost)
        )
        .into());
    }
    if let Some(locked) = workflow.locked.as_ref().filter(|_| sources) {
        restore(locked, &engine, &progress)?;
        locked::adopt(&engine, &store, &project);
    }
    let here = Some(outcomes.len() - fetched)
        .filter(|&count| count > 0)
        .map(|count| format!("; {count} here already"));
    Ok(writeln!(
        std::io::stdout(),
        "pulled {} from {address}{}",
        counted(fetched, "result"),
        here.unwrap_or_default()
    )?)
}

/// A stranger's lock may name any path, so only new, visible files below the pipeline's folder are written.
fn restore(locked: &Locked, engine: &Engine, progress: &Progress) -> Result<()> {
    for (whence, hash) in locked.lock.files() {
        let path = match whence {
            Whence::File { file } if locked.place_of(file).symlink_metadata().is_ok() => continue,
            Whence::File { file } => is_below(file).then(|| locked.place_of(file)),
            Whence::Outside { .. } => None,
            Whence::Hub { .. } | Whence::Url { .. } => continue,
        };
        let copy = engine.supply.fetch("", hash).map_err(|why| {
            anyhow!("{whence} cannot be fetched: {why}; have it pushed with `cache push --sources`")
        })?;
        let Some(path) = path else {
            progress.say(&printable(&format!("{whence} does not belong below the pipeline's folder, and stays in the cache as {}", copy.display())));
            continue;
        };
        fs_err::create_dir_all(path.with_file_name(""))?;
        let mut draft = crate::atomic_file::beside(&path)?;
        std::io::copy(&mut fs_err::File::open(copy)?, &mut draft)?;
        draft.persist_noclobber(&path)?;
        progress.say(&printable(&format!("wrote {}", path.display())));
    }
    Ok(())
}

fn is_below(file: &Path) -> bool {
    file.components().all(|part| matches!(part, Component::Normal(name) if !name.as_encoded_bytes().starts_with(b".")))
}
