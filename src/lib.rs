//! tunegraph runs LLM post-training experiments written as a YAML graph, and reruns only what changed.
//!
//! Its stable interface is the pipeline format and the command line. The library offers the latter.

mod cli;
mod draft;
mod engine;
mod model;
mod ops;
mod pipeline;
mod random;
#[cfg(test)]
mod reference;
mod report;
mod services;
mod store;
mod table;
mod tasks;
mod text;
mod train;

pub use self::cli::run_command_line;
