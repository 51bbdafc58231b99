//! The command line. Data goes to standard output, and progress to standard error.

mod ask;
mod cache;
mod check;
mod diff;
mod display;
mod export;
mod failure;
mod graph;
mod init;
mod job;
mod lock;
mod locked;
mod ops;
mod plan;
mod progress;
mod project;
mod report;
mod run;
mod runs;
mod show;
mod stored;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::{CommandFactory, Parser};

use self::failure::Failure;
use crate::engine::editor_schema;
use crate::ops::REGISTRY;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (format 1)");

/// Runs LLM post-training experiments written as a YAML graph, and reruns only what changed.
#[derive(Parser)]
#[command(name = "tunegraph", version = VERSION, max_term_width = 110)]
enum Command {
    Init(init::Arguments),
    Run(run::Arguments),
    Plan(plan::Arguments),
    Check(check::Arguments),
    Graph(graph::Arguments),
    Show(show::Arguments),
    Report(report::Arguments),
    Runs(runs::Arguments),
    Diff(diff::Arguments),
    Export(export::Arguments),
    Ask(ask::Arguments),
    Lock(lock::Arguments),
    Ops(ops::Arguments),
    #[command(subcommand)]
    Cache(cache::Command),
    /// Print the JSON Schema with which an editor completes and checks a pipeline
    Schema,
    /// Print a script that completes these commands in a shell
    Completions {
        shell: clap_complete::Shell,
    },
    /// What `run --executor slurm` has a node do
    #[command(hide = true)]
    Job(job::Arguments),
}

/// Does what the `tunegraph` binary does. The first argument is the program's name.
pub fn run_command_line(
    arguments: impl IntoIterator<Item = impl Into<OsString> + Clone>,
) -> ExitCode {
    let result = Command::try_parse_from(arguments).map_err(Failure::Arguments).and_then(dispatch);
    result.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn dispatch(command: Command) -> Result<(), Failure> {
    match command {
        Command::Init(arguments) => init::init(arguments),
        Command::Run(arguments) => run::run(arguments),
        Command::Plan(arguments) => plan::plan(arguments),
        Command::Check(arguments) => check::check(arguments),
        Command::Graph(arguments) => graph::graph(arguments),
        Command::Show(arguments) => show::show(arguments),
        Command::Report(arguments) => report::report(arguments),
        Command::Runs(arguments) => runs::runs(arguments),
        Command::Diff(arguments) => diff::diff(arguments),
        Command::Export(arguments) => export::export(arguments),
        Command::Ask(arguments) => ask::ask(arguments),
        Command::Lock(arguments) => lock::lock(arguments),
        Command::Job(arguments) => job::job(arguments),
        Command::Ops(arguments) => ops::ops(arguments),
        Command::Cache(command) => cache::cache(command),
        Command::Schema => Ok(writeln!(std::io::stdout(), "{:#}", editor_schema(&REGISTRY))?),
        Command::Completions { shell } => {
            // Into memory, since it panics on a closed pipe.
            let mut script = vec![];
            clap_complete::generate(shell, &mut Command::command(), "tunegraph", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    }
}
