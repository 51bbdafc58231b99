//! The command line. Data goes to standard output, and progress to standard error.

mod ask;
mod check;
mod display;
mod export;
mod failure;
mod ops;
mod plan;
mod progress;
mod project;
mod run;
mod show;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;

/// Runs LLM post-training experiments written as a YAML graph, and reruns only what changed.
#[derive(Parser)]
#[command(name = "tunegraph", version, max_term_width = 110)]
enum Command {
    Run(run::Arguments),
    Plan(plan::Arguments),
    Check(check::Arguments),
    Show(show::Arguments),
    Ops(ops::Arguments),
    Export(export::Arguments),
    Ask(ask::Arguments),
}

/// Does what the `tunegraph` binary does. The first argument is the program's name.
pub fn run_command_line(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> ExitCode {
    let result = match Command::try_parse_from(arguments) {
        Ok(Command::Run(arguments)) => run::run(arguments),
        Ok(Command::Plan(arguments)) => plan::plan(arguments),
        Ok(Command::Check(arguments)) => check::check(arguments),
        Ok(Command::Show(arguments)) => show::show(arguments),
        Ok(Command::Ops(arguments)) => ops::ops(arguments),
        Ok(Command::Export(arguments)) => export::export(arguments),
        Ok(Command::Ask(arguments)) => ask::ask(arguments),
        Err(error) => Err(failure::Failure::Arguments(error)),
    };
    result.map_or_else(failure::Failure::report, |()| ExitCode::SUCCESS)
}
