//! Which pipelines have used each result and when, as the run records tell it.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use indexmap::IndexSet;

use super::{Hash, Store};

#[derive(Default)]
pub struct Usage {
    pub uses: HashMap<Hash, Used>,
    /// The last result of each stage of each pipeline.
    pub newest: HashSet<Hash>,
}

pub struct Used {
    /// The latest first, as `Start` names them.
    pub pipelines: IndexSet<String>,
    /// The stage that it was last the result of, the number of that run, and when that ended.
    pub stage: String,
    pub run: usize,
    pub at: SystemTime,
}

impl Usage {
    pub fn of(store: &Store) -> Self {
        let mut usage = Self::default();
        // A stage that is not in a whole run of its pipeline has been renamed or removed.
        let (mut stages, mut whole) = (HashSet::new(), HashSet::new());
        for run in store.runs() {
            let (pipeline, took) = (
                &run.start.pipeline,
                run.seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
            );
            let started = humantime::parse_rfc3339(&run.start.started).unwrap_or(UNIX_EPOCH);
            let at = started.checked_add(took.unwrap_or_default()).unwrap_or(started);
            for entry in run.stages.iter().filter(|entry| !entry.outputs.is_empty()) {
                let Some(key) = entry.key else { continue };
                let first = || Used {
                    pipelines: IndexSet::new(),
                    stage: entry.name.clone(),
                    run: run.number,
                    at,
                };
                usage.uses.entry(key).or_insert_with(first).pipelines.insert(pipeline.clone());
                if !whole.contains(pipeline)
                    && stages.insert((pipeline.clone(), entry.name.clone()))
                {
                    usage.newest.insert(key);
                }
            }
            if run.seconds.is_some()
                && run.start.targets.is_empty()
                && run.stages.iter().all(|entry| !entry.outputs.is_empty())
            {
                whole.insert(pipeline.clone());
            }
        }
        usage
    }
}
