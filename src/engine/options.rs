//! The settings of one run, as the command line gives them.

use std::collections::BTreeSet;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::interrupt::Interrupt;
use crate::services::slurm::SlurmClient;
use crate::store::remote::RemoteAddress;

/// How and where stages run. None of these settings is part of a cache key.
#[derive(Default)]
pub struct RunOptions {
    /// The stages that run even if they are cached.
    pub force: BTreeSet<usize>,
    /// The stages whose outputs must be on this machine, and not only known to be on a remote.
    pub needed_locally: BTreeSet<usize>,
    /// The remote cache that is asked for results.
    pub remote: Option<RemoteAddress>,
    /// The cluster that heavy stages are submitted to. Without one, all stages run in this process.
    pub slurm: Option<SlurmClient>,
    /// The maximum number of stages that run at once.
    pub jobs: Option<NonZeroUsize>,
    /// The number of threads that all running stages share.
    pub threads: Option<NonZeroUsize>,
    /// Whether other stages still start after one has failed.
    pub keep_going: bool,
    pub offline: bool,
    /// The hosts that the user has allowed the pipeline to send rows to.
    pub allowed_hosts: Vec<String>,
    /// Whether the user has allowed stages to start the programs that the pipeline names.
    pub allow_commands: bool,
    /// Whether a locked result from an earlier version of its operator counts only under `--locked`.
    /// Commands that just read results accept it from an adopted lock too.
    pub needs_current_versions: bool,
    /// The value of `--device`.
    pub device: String,
    /// The GPUs that `device` stands for. Stages take turns with them.
    pub gpus: Vec<String>,
    /// The time between checkpoints. Zero saves one after every training step.
    pub checkpoint_every: Duration,
    /// The folder for TensorBoard's event files.
    pub tensorboard: Option<PathBuf>,
    pub interrupt: Arc<Interrupt>,
}
