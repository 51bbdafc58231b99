//! The list of commands, each of which is a struct of arguments and one `cmd_` function.
//!
//! clap prints the doc comments of those structs and of their fields in `--help`, so they are
//! written for users. The first paragraph is the summary, which `-h` shows alone.

mod ask;
mod cache;
mod chat;
mod check;
mod completions;
mod diff;
mod export;
mod graph;
mod init;
mod job;
mod lock;
mod ops;
mod plan;
mod report;
mod run;
mod runs;
mod schema;
mod serve;
mod show;

use super::command_error::CommandError;

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (format 1)");

/// Runs LLM post-training experiments written as a YAML graph, and reruns only what changed.
#[derive(clap::Parser)]
#[command(name = "tunegraph", version = VERSION, max_term_width = 110)]
pub enum Command {
    Init(init::InitArgs),
    Run(run::RunArgs),
    Plan(plan::PlanArgs),
    Check(check::CheckArgs),
    Graph(graph::GraphArgs),
    Show(show::ShowArgs),
    Report(report::ReportArgs),
    Runs(runs::RunsArgs),
    Diff(diff::DiffArgs),
    Export(export::ExportArgs),
    Ask(ask::AskArgs),
    Chat(chat::ChatArgs),
    Serve(serve::ServeArgs),
    Lock(lock::LockArgs),
    Ops(ops::OpsArgs),
    #[command(subcommand)]
    Cache(cache::CacheCommand),
    Schema(schema::SchemaArgs),
    Completions(completions::CompletionsArgs),
    #[command(hide = true)]
    Job(job::JobArgs),
}

pub fn run_command(command: Command) -> Result<(), CommandError> {
    match command {
        Command::Init(args) => init::cmd_init(&args),
        Command::Run(args) => run::cmd_run(&args),
        Command::Plan(args) => plan::cmd_plan(&args),
        Command::Check(args) => check::cmd_check(&args),
        Command::Graph(args) => graph::cmd_graph(&args),
        Command::Show(args) => show::cmd_show(&args),
        Command::Report(args) => report::cmd_report(&args),
        Command::Runs(args) => runs::cmd_runs(&args),
        Command::Diff(args) => diff::cmd_diff(&args),
        Command::Export(args) => export::cmd_export(&args),
        Command::Ask(args) => ask::cmd_ask(&args),
        Command::Chat(args) => chat::cmd_chat(&args),
        Command::Serve(args) => serve::cmd_serve(&args),
        Command::Lock(args) => lock::cmd_lock(&args),
        Command::Ops(args) => ops::cmd_ops(&args),
        Command::Cache(command) => cache::cmd_cache(&command),
        Command::Schema(args) => schema::cmd_schema(&args),
        Command::Completions(args) => completions::cmd_completions(&args),
        Command::Job(args) => job::cmd_job(&args),
    }
}
