use std::io::Write;

use super::failure::Failure;
use super::progress::Progress;
use super::project::{Project, project_folder};
use crate::engine::Engine;
use crate::engine::lock::{HEADING, Lock, Whence};
use crate::model::cpu_description;
use crate::ops::REGISTRY;
use crate::pipeline::layers::read_text;
use crate::text::{counted, quoted_few};

/// Write a lock file beside the pipeline, with its sources, results and metrics
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
}

pub fn lock(Arguments { project }: Arguments) -> Result<(), Failure> {
    let (workflow, store, path) =
        (project.workflow()?, project.store()?, Lock::beside(&project.file));
    let is_a_lock = || {
        read_text(&path).is_ok_and(|text| text.trim().is_empty() || text.contains(HEADING))
            || Lock::read(&path).is_ok()
    };
    if path.exists() && !is_a_lock() {
        return Err(Failure::Usage(format!(
            "{} is there already, and is not tunegraph's; move it, or rename the pipeline",
            path.display()
        )));
    }
    let progress = Progress::new(&workflow);
    let engine = Engine::new(&workflow, &store, &progress, project.options());
    let outcomes = engine.look_up(&Vec::from_iter(0..workflow.stages.len()));
    let lock = engine.lock(
        &outcomes,
        (&project_folder(Some(&project.file))?, cpu_description()),
        &REGISTRY,
    )?;

    let mut draft = crate::atomic_file::beside(&path)?;
    draft.write_all(lock.text()?.as_bytes())?;
    draft.persist(&path)?;

    let missing = Vec::from_iter(
        outcomes.iter().filter(|outcome| outcome.record.is_none()).map(|outcome| &outcome.name),
    );
    progress.say(&format!(
        "locked the results of {} of {}",
        outcomes.len() - missing.len(),
        counted(outcomes.len(), "stage")
    ));
    if !missing.is_empty() {
        progress.say(&format!("no up-to-date result for {}; run the pipeline, or give the --set that the run had, and lock again", quoted_few(missing)));
    }
    let local = lock.files().map(|(whence, _)| whence).filter(|whence| whence.is_local());
    let local = indexmap::IndexSet::<String>::from_iter(local.map(Whence::to_string));
    if !local.is_empty() {
        progress.say(&format!(
            "a colleague also needs {}, which `cache push --sources` carries",
            quoted_few(local)
        ));
    }
    Ok(writeln!(std::io::stdout(), "{}", path.display())?)
}
