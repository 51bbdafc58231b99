use std::io::Write;

use super::failure::Failure;
use super::locked;
use super::project::{Project, targets};
use crate::engine::{Engine, RunOptions};
use crate::text::counted;

/// Report every mistake in a pipeline file, and download nothing
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
}

pub fn check(Arguments { project }: Arguments) -> Result<(), Failure> {
    let (workflow, store) = (project.workflow()?, project.store()?);
    let engine = Engine::new(&workflow, &store, &(), RunOptions::default());
    locked::refuse_drift(&engine, &targets(&workflow, &[])?)?;
    let stages = counted(workflow.stages.len(), "stage");
    Ok(writeln!(std::io::stdout(), "{}: {stages}, no mistakes", project.file.display())?)
}
