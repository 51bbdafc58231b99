//! The `Operator` trait, and everything that an operator is given to work with.
//!
//! An operator is a struct of parameters. That one struct yields the validation of `with`, the
//! cache key and the reference documentation.

mod checker;
mod checkpoint;
mod correction;
mod definition;
mod inputs;
mod job;
mod live_log;
mod result_log;
mod spec;

use anyhow::Result;

pub use self::checker::ParamChecker;
pub use self::checkpoint::Checkpointer;
pub use self::correction::{Correction, InputCheck};
pub use self::definition::{EXECUTION_ONLY, ParsedOperator, RegisteredOperator};
pub use self::inputs::{InputEdge, InputEdges, InputRecords};
pub use self::job::{Job, JobStage, ROWS_FILE};
pub use self::live_log::LiveLog;
pub use self::spec::{ArtifactKind, InputArity, InputPort, OperatorSpec, OutputPort};
use super::source::{Source, SourceResolver};
use crate::services::endpoint::Endpoint;

/// One kind of work that a stage can do, like a rule in Bazel. `self` holds the stage's parameters.
///
/// The result of `run` may depend only on those parameters, on the inputs, and on what the other
/// methods declare. Otherwise the cache key would not cover it.
pub trait Operator: Send + Sync {
    fn spec() -> OperatorSpec
    where
        Self: Sized;

    /// Returns the outputs, if they depend on the parameters. They replace those of `spec`.
    fn outputs(&self) -> Option<Vec<OutputPort>> {
        None
    }

    /// Returns an earlier version of the operator that gave the same result as this one does, for
    /// these parameters and for the inputs that `is_connected` accepts. The key then holds that
    /// version, so that stored results stay valid.
    fn unchanged_since(&self, _is_connected: &dyn Fn(&str) -> bool) -> Option<u32> {
        None
    }

    /// Returns a later version of the operator that changed the result only for some inputs.
    fn correction(&self, _is_connected: &dyn Fn(&str) -> bool) -> Option<Correction> {
        None
    }

    /// Describes the order of the keys in the parameters' maps, if that reaches the result. The key
    /// otherwise ignores it.
    fn map_order(&self) -> Option<String> {
        None
    }

    /// Reports the errors that the parameters' types cannot rule out. It must download nothing.
    fn check(&self, _checker: &mut ParamChecker) {}

    /// Returns whether `run` calls `Job::seed`. Only then is the seed part of the key.
    fn uses_seed(&self) -> bool {
        false
    }

    /// Returns whether `run` works through a large table on several threads, if it is given them.
    fn is_parallel(&self, _sources: &[Source]) -> bool {
        false
    }

    /// Returns whether `run` takes only a moment even with a model or an index as an input, so that
    /// it is not worth a Slurm job.
    fn is_trivial(&self) -> bool {
        false
    }

    /// Returns the name of an input, and the name of the metric that `run` reads from the stages
    /// that feed it. The metric's values are part of the key.
    fn reads_metric(&self) -> Option<(&'static str, &str)> {
        None
    }

    /// Returns the service that this operator, or a reader of its output, sends rows to. The
    /// service's `id` is part of the key.
    fn endpoint(&self) -> Option<Endpoint> {
        None
    }

    /// Returns each program that `run` starts, with its arguments. They need the user's permission.
    fn commands(&self) -> Vec<Vec<String>> {
        vec![]
    }

    /// Returns every file that `run` reads, other than its inputs. Their hashes are part of the key.
    fn sources(&self, _resolver: &SourceResolver) -> Result<Vec<Source>> {
        Ok(vec![])
    }

    /// Reads the inputs from `job`, and writes every output to it.
    fn run(&self, job: &mut Job) -> Result<()>;
}
