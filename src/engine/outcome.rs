//! What became of a stage, and how the engine says so while it works.

use std::path::PathBuf;
use std::sync::Arc;

use indexmap::IndexMap;
use serde::Serialize;

use super::ResolvedStage;
use super::lock::Verdict;
use crate::store::{Hash, Metrics, Record};

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum StageStatus {
    Ran,
    Cached,
    Failed,
    Skipped,
    /// In a plan: it would run.
    Stale,
    /// In a plan: it reads a stale stage, which may yet come out the same.
    Waiting,
}

impl std::fmt::Display for StageStatus {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// One element of `stages` in the output of `--json`.
#[derive(Clone, Serialize)]
pub struct StageOutcome {
    pub name: String,
    pub op: &'static str,
    pub key: Option<Hash>,
    pub status: StageStatus,
    pub reason: String,
    /// Spent on it in this run.
    pub seconds: f64,
    pub metrics: Metrics,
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
    /// Those that Slurm was given for it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<ClusterJob>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked: Option<Verdict>,
    #[serde(skip)]
    pub(super) has_lost_input: bool,
    /// In a plan: how long the stage's last result took to make.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub last_seconds: Option<f64>,
    /// In a plan.
    #[serde(flatten)]
    pub touches: Option<Touches>,
    #[serde(skip)]
    pub record: Option<Arc<Record>>,
}

#[derive(Clone, Serialize)]
pub struct ClusterJob {
    pub id: u64,
    pub node: Option<String>,
    pub log: PathBuf,
}

/// What a stage reads from outside the pipeline, and where it sends rows.
#[derive(Clone, Default, Serialize)]
pub struct Touches {
    pub files: Vec<String>,
    pub hosts: Vec<Host>,
}

#[derive(Clone, Serialize, PartialEq, Eq, Hash)]
pub struct Host {
    pub host: String,
    /// The variable whose value is sent to it.
    pub key_env: Option<String>,
    pub needs_permission: bool,
}

impl StageOutcome {
    /// The status as people are told it.
    pub fn word(&self) -> String {
        if self.pinned { "pinned".to_owned() } else { self.status.to_string() }
    }

    pub fn new(step: &ResolvedStage, status: StageStatus, reason: impl Into<String>) -> Self {
        Self {
            name: step.name.clone(),
            op: step.definition.spec.name,
            key: None,
            status,
            reason: reason.into(),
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
            touches: None,
            record: None,
        }
    }
}

/// How far a piece of long work has come.
pub struct ProgressUpdate<'a> {
    pub done: u64,
    pub total: Option<u64>,
    /// What is counted, such as `steps` or `bytes`.
    pub unit: &'a str,
    /// Such as the loss and the rate.
    pub detail: &'a str,
}

pub trait Observer: Sync {
    fn started(&self, _step: &ResolvedStage, _reason: &str) {}
    fn progress(&self, _stage: &str, _advance: ProgressUpdate) {}
    fn info(&self, _stage: &str, _text: &str) {}
    fn warn(&self, _stage: &str, _text: &str) {}
    fn finished(&self, _outcome: &StageOutcome) {}
}

/// Says nothing.
impl Observer for () {}
