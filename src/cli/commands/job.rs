//! `tunegraph job` is the hidden command that runs one stage on a Slurm node.

use std::num::NonZeroUsize;

use anyhow::Context;

use crate::cli::command_error::CommandError;
use crate::cli::progress::{ProgressPrinter, WAITING_FOR_GC};
use crate::engine::{Engine, JobSpec};
use crate::ops::REGISTRY;
use crate::store::Store;

/// Run one stage as a Slurm job
///
/// `tunegraph run --executor slurm` starts this command on a node, and describes the stage on its
/// standard input.
#[derive(clap::Args)]
pub struct JobArgs {
    /// The ID of the Slurm job
    #[arg(long, env = "SLURM_JOB_ID")]
    id: u64,
    /// The number of threads that the stage may use
    #[arg(long, env = "SLURM_CPUS_ON_NODE")]
    threads: NonZeroUsize,
}

pub fn cmd_job(args: &JobArgs) -> Result<(), CommandError> {
    let spec: JobSpec = serde_json::from_reader(std::io::stdin().lock())
        .context("standard input is not a job description from this version of tunegraph")?;
    let workflow = spec.workflow(&REGISTRY)?;
    let store = Store::new(spec.cache.clone());
    let options = spec.options();
    let progress = ProgressPrinter::new(&workflow);
    let interrupt = options.interrupt.clone();
    progress.exit_on_interrupt(interrupt.clone())?;
    let _gc_guard = store.lock_shared(|| progress.print_line(WAITING_FOR_GC));
    match Engine::new(&workflow, &store, &progress, options).run_job_spec(
        spec,
        args.id,
        args.threads,
    ) {
        Err(_) if interrupt.is_requested() => Err(CommandError::Interrupted),
        result => Ok(result?),
    }
}
