//! What became of a stage in a run, or would become of it in a plan. `--json` prints these types.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;

use super::lock::LockVerdict;
use crate::store::{Hash, Metrics, StageRecord};

/// The state that a stage ends in. A plan uses only `Cached`, `Stale` and `Waiting`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StageStatus {
    /// The stage was executed, and its result was stored.
    Ran,
    /// The stage's result was found here or on a remote.
    Cached,
    Failed,
    /// An input had no result, or the run was stopped before the stage finished.
    Skipped,
    /// The stage would run.
    Stale,
    /// The stage depends on a stale one. It stays cached if that one gives the same bytes again.
    Waiting,
}

impl std::fmt::Display for StageStatus {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// What became of one stage. It is one element of `stages` in the output of `--json`.
#[derive(Clone, Serialize)]
pub struct StageOutcome {
    pub name: String,
    pub op: &'static str,
    /// The cache key, if the stage's inputs and sources were there to compute it from.
    pub key: Option<Hash>,
    pub status: StageStatus,
    /// Why the stage has this status.
    pub reason: String,
    /// The time that was spent on the stage in this run.
    pub seconds: f64,
    pub metrics: Metrics,
    /// The path at which each output can be read.
    pub outputs: IndexMap<String, PathBuf>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// Whether the result is the one that `pin` names.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pinned: bool,
    /// Whether the result is from a remote.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub remote: bool,
    /// The Slurm jobs that worked on the stage.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<ClusterJob>,
    /// How the result compares with the lock file, under `--locked`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked: Option<LockVerdict>,
    /// Whether an input could not be fetched from a remote, so that the scheduler must rewind.
    #[serde(skip)]
    pub(super) has_lost_input: bool,
    /// How long the stage's last result took to make. Only a plan sets this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_seconds: Option<f64>,
    /// What the stage would reach outside the pipeline. Only a plan sets this.
    #[serde(flatten)]
    pub external_access: Option<ExternalAccess>,
    /// The stage's result, if it has one.
    #[serde(skip)]
    pub record: Option<Arc<StageRecord>>,
}

/// A job that Slurm was given for a stage.
#[derive(Clone, Serialize)]
pub struct ClusterJob {
    pub id: u64,
    /// The node that the job was last seen on.
    pub node: Option<String>,
    pub log: PathBuf,
}

/// The files that a stage reads from outside the pipeline, the hosts that it sends rows to, and
/// the programs that it starts.
#[derive(Clone, Default, Serialize)]
pub struct ExternalAccess {
    pub files: Vec<String>,
    pub hosts: Vec<ContactedHost>,
    /// Each program, followed by its arguments.
    pub commands: Vec<Vec<String>>,
}

/// A host that a stage sends rows to.
#[derive(Clone, Serialize, PartialEq, Eq, Hash)]
pub struct ContactedHost {
    pub host: String,
    /// The environment variable whose value is sent to the host as the API key.
    pub key_env: Option<String>,
    /// Whether the user must name the host with `--allow-host`.
    pub needs_permission: bool,
}

impl StageOutcome {
    /// Creates an outcome that has no key and no result.
    pub(super) fn new(name: String, op: &'static str, status: StageStatus, reason: String) -> Self {
        Self {
            name,
            op,
            key: None,
            status,
            reason,
            seconds: 0.0,
            metrics: Metrics::new(),
            outputs: IndexMap::new(),
            notes: vec![],
            error: None,
            pinned: false,
            remote: false,
            jobs: vec![],
            locked: None,
            has_lost_input: false,
            last_seconds: None,
            external_access: None,
            record: None,
        }
    }

    /// Returns the status as it is shown to people, with `pinned` as a status of its own.
    pub fn status_label(&self) -> String {
        if self.pinned { "pinned".to_owned() } else { self.status.to_string() }
    }
}
