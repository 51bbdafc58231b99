use std::num::NonZeroUsize;

use anyhow::Context;

use super::failure::Failure;
use super::progress::Progress;
use crate::engine::{Engine, JobSpec};
use crate::ops::REGISTRY;
use crate::store::Store;

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(long, env = "SLURM_JOB_ID")]
    id: u64,
    #[arg(long, env = "SLURM_CPUS_ON_NODE")]
    threads: NonZeroUsize,
}

pub fn job(Arguments { id, threads }: Arguments) -> Result<(), Failure> {
    let order: JobSpec = serde_json::from_reader(std::io::stdin().lock())
        .context("standard input holds no order of this release")?;
    let (workflow, store, options) =
        (order.workflow(&REGISTRY)?, Store::new(order.cache.clone()), order.options());
    let (progress, interrupt) = (Progress::new(&workflow), options.interrupt.clone());
    progress.exit_on_interrupt(interrupt.clone())?;
    let _attending = store.attend(|| progress.say("waiting for `tunegraph cache gc` to end"));
    match Engine::new(&workflow, &store, &progress, options).fulfil(order, id, threads) {
        Err(_) if interrupt.is_requested() => Err(Failure::Interrupted),
        result => Ok(result?),
    }
}
