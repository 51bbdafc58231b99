//! Works out from the run records which pipelines have used each result, and when.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use indexmap::IndexSet;

use super::runs::{RunRecord, RunStageEntry};
use super::{Hash, Store};

/// A summary of how the recorded runs have used the results in a cache.
#[derive(Default)]
pub struct CacheUsage {
    /// The usage of each result that a run has used, by cache key.
    pub by_key: HashMap<Hash, ResultUsage>,
    /// The cache key of the latest result of each stage that a pipeline still has.
    pub latest_keys: HashSet<Hash>,
}

/// The pipelines that have used one result, and its most recent use.
pub struct ResultUsage {
    /// The paths of the pipelines as in `RunHeader::pipeline`, most recent first. It is never empty.
    pub pipelines: IndexSet<String>,
    /// The name of the stage that used the result last.
    pub last_stage: String,
    /// The number of the run that used the result last.
    pub last_run: usize,
    /// When that run ended.
    pub last_used_at: SystemTime,
}

impl CacheUsage {
    pub fn of(store: &Store) -> Self {
        let mut usage = Self::default();
        let mut seen_stages = HashSet::new();
        // Runs are read newest first. A complete run lists all the stages of its pipeline, so a
        // stage that appears only in older runs has been renamed or removed.
        let mut fully_listed_pipelines = HashSet::new();
        for run in store.runs() {
            let pipeline = &run.start.pipeline;
            let ended_at = end_time(&run);
            for entry in run.stages.iter().filter(|entry| has_result(entry)) {
                let Some(key) = entry.key else { continue };
                let result_usage = usage.by_key.entry(key).or_insert_with(|| ResultUsage {
                    pipelines: IndexSet::new(),
                    last_stage: entry.name.clone(),
                    last_run: run.number,
                    last_used_at: ended_at,
                });
                result_usage.pipelines.insert(pipeline.clone());
                if !fully_listed_pipelines.contains(pipeline)
                    && seen_stages.insert((pipeline.clone(), entry.name.clone()))
                {
                    usage.latest_keys.insert(key);
                }
            }
            if is_complete(&run) {
                fully_listed_pipelines.insert(pipeline.clone());
            }
        }
        usage
    }
}

/// Returns when a run ended, or when it started if its record has no end.
fn end_time(run: &RunRecord) -> SystemTime {
    let started = humantime::parse_rfc3339(&run.start.started).unwrap_or(UNIX_EPOCH);
    let duration = run.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    started.checked_add(duration.unwrap_or_default()).unwrap_or(started)
}

fn has_result(entry: &RunStageEntry) -> bool {
    !entry.outputs.is_empty()
}

/// Returns whether a run covered its whole pipeline, reached its end and got every result.
fn is_complete(run: &RunRecord) -> bool {
    run.seconds.is_some() && run.start.targets.is_empty() && run.stages.iter().all(has_result)
}
