//! The command line, which writes data to standard output and progress to standard error.
//!
//! `commands/` has one file for each command. The other modules hold what several commands share.

mod args;
mod command_error;
mod commands;
mod diagnostics;
mod git;
mod history;
mod lock_comparison;
mod lock_file;
mod progress;
mod staging;
mod stored_output;
mod terminal;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

use self::command_error::CommandError;
use self::commands::Command;

/// Does what the `tunegraph` binary does. The first argument is the program's name.
pub fn run_command_line(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> ExitCode {
    let command = Command::try_parse_from(arguments).map_err(CommandError::Clap);
    match command.and_then(commands::run_command) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => error.report(),
    }
}
