//! Works out from the run records which pipelines have used each result, and when.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use indexmap::IndexSet;

use super::runs::{Entry, Run};
use super::{Hash, Store};

/// A summary of how the recorded runs have used the results in a cache.
#[derive(Default)]
pub struct Usage {
    /// The usage of each result that a run has used, by cache key.
    pub uses: HashMap<Hash, Used>,
    /// The cache key of the latest result of each stage that a pipeline still has.
    pub newest: HashSet<Hash>,
}

/// The pipelines that have used one result, and its most recent use.
pub struct Used {
    /// The paths of the pipelines as in `RunHeader::pipeline`, most recent first. It is never empty.
    pub pipelines: IndexSet<String>,
    /// The name of the stage that used the result last.
    pub stage: String,
    /// The number of the run that used the result last.
    pub run: usize,
    /// When that run ended.
    pub at: SystemTime,
}

impl Usage {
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
                let result_usage = usage.uses.entry(key).or_insert_with(|| Used {
                    pipelines: IndexSet::new(),
                    stage: entry.name.clone(),
                    run: run.number,
                    at: ended_at,
                });
                result_usage.pipelines.insert(pipeline.clone());
                if !fully_listed_pipelines.contains(pipeline)
                    && seen_stages.insert((pipeline.clone(), entry.name.clone()))
                {
                    usage.newest.insert(key);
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
fn end_time(run: &Run) -> SystemTime {
    let started = humantime::parse_rfc3339(&run.start.started).unwrap_or(UNIX_EPOCH);
    let duration = run.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    started.checked_add(duration.unwrap_or_default()).unwrap_or(started)
}

fn has_result(entry: &Entry) -> bool {
    !entry.outputs.is_empty()
}

/// Returns whether a run covered its whole pipeline, reached its end and got every result.
fn is_complete(run: &Run) -> bool {
    run.seconds.is_some() && run.start.targets.is_empty() && run.stages.iter().all(has_result)
}
