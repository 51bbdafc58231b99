//! Runs a pipeline's stages, or finds their results in the store.

mod budget;
mod execute;
mod job;
mod key;
mod operator;
mod outcome;
mod schedule;
mod sources;
mod workflow;

pub use self::execute::{Engine, Options};
pub use self::job::Job;
#[cfg(test)]
pub use self::key::Recipe;
pub use self::operator::{
    Arity, Checker, Definition, EXECUTION_ONLY, Input, Kind, Operator, Output, Spec,
};
pub use self::outcome::{Advance, Observer, Outcome, Status};
pub use self::sources::{Finder, Source};
pub use self::workflow::{Step, Workflow};
