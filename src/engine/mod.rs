//! Runs a pipeline's stages, or finds their results in the store.

mod budget;
mod cluster;
mod editor;
mod execute;
mod find;
mod interrupt;
mod job;
mod journal;
mod key;
pub mod lock;
mod operator;
mod order;
mod outcome;
mod pin;
mod plan;
mod resume;
mod schedule;
mod sources;
mod supply;
mod wiring;
mod workflow;

pub use self::editor::editor_schema;
pub use self::execute::{Engine, RunOptions};
pub use self::interrupt::Interrupt;
pub use self::job::Job;
pub use self::journal::hide_secrets;
#[cfg(test)]
pub use self::key::KeyInputs;
pub use self::operator::{
    Arity, ArtifactKind, EXECUTION_ONLY, InputPort, Operator, OperatorDefinition, OperatorSpec,
    OutputPort, ParamChecker,
};
pub use self::order::JobSpec;
pub use self::outcome::{Observer, ProgressUpdate, StageOutcome, StageStatus};
pub use self::resume::Checkpointer;
pub use self::sources::{Source, SourceResolver};
pub use self::supply::RemoteCache;
pub use self::workflow::{InputEdge, ResolvedStage, Workflow};
