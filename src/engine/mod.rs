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
pub use self::execute::{Engine, Options};
pub use self::interrupt::Interrupt;
pub use self::job::Job;
pub use self::journal::hide_secrets;
#[cfg(test)]
pub use self::key::Recipe;
pub use self::operator::{
    Arity, Checker, Definition, EXECUTION_ONLY, Input, Kind, Operator, Output, Spec,
};
pub use self::order::Order;
pub use self::outcome::{Advance, Observer, Outcome, Status};
pub use self::resume::Checkpoints;
pub use self::sources::{Finder, Source};
pub use self::supply::Supply;
pub use self::workflow::{Step, Wire, Workflow};
