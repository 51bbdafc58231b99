//! Runs a stage as a Slurm job, on a node that shares the cache with this machine.
//!
//! The submitting process writes a `JobSpec` into a batch script (`submit`), and waits (`watch`).
//! On the node, `tunegraph job` reads the spec and runs the stage (`worker`). The record that the
//! job stores decides whether it succeeded. The queue only says whether one may still come.

mod job_spec;
mod submit;
mod watch;
mod worker;

pub use self::job_spec::JobSpec;
