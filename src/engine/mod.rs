//! The engine runs a pipeline's stages, or finds their results in the cache.
//!
//! It works like a build system such as Bazel. A stage is an action, whose key is a hash of all
//! that its result depends on, and a stage whose key is in the cache does not run.
//!
//! | Module | Job |
//! |---|---|
//! | `operator` | The trait that operators implement, and the `Job` that they run with |
//! | `workflow` | A pipeline whose operators, parameters and inputs have been checked |
//! | `source` | Files from outside the pipeline: local files, URLs and the hub |
//! | `key` | Cache keys, and why one changed |
//! | `cache` | Finding a key's result, here or on a remote |
//! | `plan` | What a run would do |
//! | `permission` | Refusing a run whose programs the user has not allowed |
//! | `run` | The scheduler, and executing one stage |
//! | `cluster` | Executing a stage as a Slurm job |
//! | `lock` | Lock files |
//! | `tensorboard` | Event files |
//!
//! Most of them add their own methods to `Engine`. A stage's `index` is its position in
//! `Workflow::stages`.

mod cache;
mod cluster;
mod interrupt;
mod key;
pub mod lock;
mod observer;
mod operator;
mod options;
mod outcome;
mod permission;
mod plan;
mod run;
mod secrets;
mod source;
mod tensorboard;
mod workflow;

use std::path::PathBuf;

use anyhow::Result;

pub use self::cache::RemoteCache;
pub use self::cluster::JobSpec;
pub use self::interrupt::Interrupt;
#[cfg(test)]
pub use self::key::{KeyInputs, earlier_keys};
pub use self::observer::{Observer, ProgressUpdate};
pub use self::operator::{
    ArtifactKind, Checkpointer, Correction, EXECUTION_ONLY, InputArity, InputCheck, InputEdge, Job,
    LiveLog, Operator, OperatorSpec, OutputPort, ParamChecker, ROWS_FILE, RegisteredOperator,
};
pub use self::options::RunOptions;
pub use self::outcome::{StageOutcome, StageStatus};
pub use self::secrets::hide_secrets;
use self::source::{FetchPolicy, KnownSources};
pub use self::source::{Source, SourceResolver};
pub use self::workflow::{ResolvedStage, Workflow, editor_schema};
use crate::store::Store;

/// Plans, runs and reads the stages of one workflow against one store, for the length of a command.
pub struct Engine<'a> {
    workflow: &'a Workflow,
    store: &'a Store,
    observer: &'a dyn Observer,
    options: RunOptions,
    known_sources: KnownSources,
    pub remote_cache: RemoteCache<'a>,
    /// The paths from the cache to the pipeline, and then to the files that it extends. They identify
    /// a pipeline in the cache, because they stay the same when a whole project is moved.
    pipeline_ids: Vec<PathBuf>,
}

impl<'a> Engine<'a> {
    pub fn new(
        workflow: &'a Workflow,
        store: &'a Store,
        observer: &'a dyn Observer,
        options: RunOptions,
    ) -> Self {
        let files = workflow.pipeline.layers.files();
        let pipeline_ids = files.iter().map(|file| store.portable_path(&file.path)).collect();
        let remote_cache =
            RemoteCache::new(store, observer, options.remote.clone(), options.offline);
        if let Some(lock) = &workflow.lock
            && let Some(remote) = &lock.adoption.remote
        {
            remote_cache.add_remote(remote);
        }
        Self {
            workflow,
            store,
            observer,
            options,
            known_sources: KnownSources::default(),
            remote_cache,
            pipeline_ids,
        }
    }

    /// Returns a stage's sources: the files that it reads from outside the pipeline.
    fn stage_sources(&self, index: usize, fetch: FetchPolicy) -> Result<Vec<Source>> {
        let stage = &self.workflow.stages[index];
        let resolver = self.source_resolver(index, fetch);
        match &self.workflow.lock {
            Some(lock) => lock.stage_sources(stage, &resolver),
            None => stage.operator.sources(&resolver),
        }
    }

    fn source_resolver(&self, index: usize, fetch: FetchPolicy) -> SourceResolver<'_> {
        let stage = &self.workflow.stages[index];
        SourceResolver {
            stage_name: &stage.name,
            declaration: &stage.declaration,
            pipeline: &self.workflow.pipeline,
            store: self.store,
            observer: self.observer,
            remote_cache: &self.remote_cache,
            known_sources: &self.known_sources,
            fetch,
        }
    }

    fn default_fetch_policy(&self) -> FetchPolicy {
        if self.options.offline { FetchPolicy::Offline } else { FetchPolicy::IfMissing }
    }

    fn is_forced(&self, index: usize) -> bool {
        self.options.force.contains(&index)
    }
}
