//! `tunegraph runs` lists the records of past runs, or describes one of them.

use std::io::Write;
use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::cli::args::CacheArgs;
use crate::cli::command_error::CommandError;
use crate::cli::history;
use crate::cli::terminal::{self, short_hash};
use crate::report::format;
use crate::store::Store;
use crate::store::runs::RunRecord;
use crate::table::to_row;

/// List past runs, or describe one of them
#[derive(clap::Args)]
pub struct RunsArgs {
    /// The number of a run to describe, or a pipeline file whose runs to list [default: list the
    /// runs of all pipelines]
    #[arg(value_name = "NUMBER|FILE")]
    number_or_file: Option<String>,
    /// List only the N most recent runs. The newest is printed last
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    limit: usize,
    /// Print JSON, which includes every stage's parameters and metrics
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn cmd_runs(args: &RunsArgs) -> Result<(), CommandError> {
    let argument = args.number_or_file.as_deref();
    let text = if let Some(number) = argument.and_then(|text| text.parse().ok()) {
        let run = history::find_run(&args.cache.existing_store(None)?, number)?;
        if args.json { format!("{:#}", json!(run)) } else { describe_run(&run)? }
    } else {
        let file = argument.map(Path::new);
        let runs = recent_runs(&args.cache.existing_store(file)?, file, args.limit);
        if args.json { format!("{:#}", json!({"runs": runs})) } else { list_runs(&runs)? }
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(())
}

/// Returns the last `limit` runs of one pipeline or of all pipelines, oldest first.
fn recent_runs(store: &Store, pipeline_file: Option<&Path>, limit: usize) -> Vec<RunRecord> {
    let pipeline = pipeline_file.map(|file| store.portable_path(file));
    let is_wanted =
        |run: &RunRecord| pipeline.as_ref().is_none_or(|path| *path == *run.start.pipeline);
    let mut runs: Vec<RunRecord> = store.runs().filter(is_wanted).take(limit).collect();
    runs.reverse();
    runs
}

fn list_runs(runs: &[RunRecord]) -> Result<String> {
    if runs.is_empty() {
        return Ok("no runs".to_owned());
    }
    let mut rows = vec![];
    for run in runs {
        rows.push(to_row(json!({
            "run": run.number,
            "started (UTC)": history::start_time(run),
            "command": history::command_line(run),
            "result": history::result_summary(run),
        }))?);
    }
    Ok(terminal::table(&rows))
}

/// Returns the run's overview, followed by a table of its stages.
fn describe_run(run: &RunRecord) -> Result<String> {
    let mut rows = vec![];
    for stage in &run.stages {
        let has_run = stage.status != "cached";
        rows.push(to_row(json!({
            "stage": stage.name,
            "status": history::status_label(stage),
            "key": stage.key.map(|key| short_hash(&key.to_string())),
            "time": has_run.then(|| format::duration(stage.seconds)),
            "why": stage.error.as_ref().or(has_run.then_some(&stage.reason)),
        }))?);
    }
    let overview = terminal::name_value_table(history::overview(run));
    Ok(format!("{overview}\n\n{}", terminal::table(&rows)).trim_end().to_owned())
}
