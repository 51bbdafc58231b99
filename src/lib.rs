//! tunegraph runs LLM post-training experiments written as a YAML graph, and reruns only what changed.
//!
//! Its stable interface is the pipeline format and the command line. The library offers the latter.

mod atomic_file;
mod cli;
mod engine;
mod grading;
mod inference;
mod model;
mod ops;
mod pipeline;
mod platform;
mod program;
mod random;
#[cfg(test)]
#[path = "../tests/reference/mod.rs"]
mod reference;
mod report;
mod search;
mod serve;
mod services;
mod statistics;
mod store;
mod strategies;
mod table;
mod tasks;
mod text;
mod train;

pub use self::cli::run_command_line;
