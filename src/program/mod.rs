//! The user's own program, which reads one JSON row a line and answers each with one line of JSON.
//!
//! `config` is how a pipeline names a program, and `files` finds the files that its key covers.
//! `running` speaks the protocol, over `pipes`.

mod config;
mod files;
mod pipes;
mod running;

pub use self::config::ProgramConfig;
pub use self::running::RunningProgram;
