//! `tunegraph check` validates a pipeline file.

use std::io::Write;

use crate::cli::args::{PipelineArgs, all_stages};
use crate::cli::command_error::CommandError;
use crate::cli::{diagnostics, lock_file};
use crate::engine::{Engine, RunOptions};
use crate::text::counted;

/// Check a pipeline file for mistakes, without running or downloading anything
#[derive(clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
}

pub fn cmd_check(args: &CheckArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    diagnostics::print_warnings(&workflow);
    let store = args.pipeline.store()?;
    let engine = Engine::new(&workflow, &store, &(), RunOptions::default());
    lock_file::ensure_no_drift(&engine, &all_stages(&workflow))?;
    let stages = counted(workflow.stages.len(), "stage");
    writeln!(std::io::stdout(), "{}: {stages}, no mistakes", args.pipeline.file.display())?;
    Ok(())
}
