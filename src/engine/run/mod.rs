//! Runs stages: the scheduler decides when, the resource pool with what, and `execute` does one.

mod execute;
mod journal;
mod resources;
mod scheduler;

pub use self::resources::ResourcePool;
