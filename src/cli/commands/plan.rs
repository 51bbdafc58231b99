//! `tunegraph plan` is a dry run: it says which stages would run, and why.

use std::io::Write;

use indexmap::IndexSet;
use serde_json::json;

use crate::cli::args::{PipelineArgs, StageSelectionArgs};
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::{diagnostics, terminal};
use crate::engine::{Engine, RunOptions, StageOutcome};
use crate::report::format;
use crate::text::command_line;

/// Show which stages would run and why, without running anything
///
/// A stage is `cached` if its result is up to date, `stale` if it would run, and `waiting` if that
/// depends on the result of a stale stage. The plan also lists the files that a run would read, the
/// hosts that it would send rows to, and the programs that it would start.
#[derive(clap::Args)]
pub struct PlanArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    #[command(flatten)]
    selection: StageSelectionArgs,
    /// Print the plan as one JSON object
    #[arg(long)]
    json: bool,
}

pub fn cmd_plan(args: &PlanArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    diagnostics::print_warnings(&workflow);
    let store = args.pipeline.store()?;
    let selected = args.selection.resolve(&workflow)?;
    let options = RunOptions {
        force: selected.forced,
        needs_current_versions: true,
        ..args.pipeline.run_options()
    };
    let outcomes = Engine::new(&workflow, &store, &WarningPrinter, options).plan(&selected.targets);

    let mut out = anstream::stdout();
    if args.json {
        writeln!(out, "{:#}", json!({"stages": outcomes}))?;
        return Ok(());
    }
    let name_width = terminal::name_width(&workflow);
    for outcome in &outcomes {
        let status = terminal::styled_status(outcome);
        let line = terminal::stage_line(status, &outcome.name, name_width, &stage_detail(outcome));
        writeln!(out, "{line}")?;
    }
    for line in external_access_lines(&outcomes) {
        writeln!(out, "{}", terminal::printable(&line))?;
    }
    writeln!(out, "{}{}", format::status_tally(&outcomes), time_estimate(&outcomes))?;
    Ok(())
}

/// Returns the text after a stage's name: why it would run, or where its result comes from.
fn stage_detail(outcome: &StageOutcome) -> String {
    match &outcome.record {
        // The plan has added a note, such as that the stage is pinned.
        Some(record) if outcome.notes.len() > record.notes.len() => {
            outcome.notes.last().cloned().unwrap_or_default()
        }
        Some(_) if outcome.remote => "on the remote".to_owned(),
        Some(_) => String::new(),
        None => match outcome.last_seconds {
            Some(seconds) => {
                format!("{} ({} last time)", outcome.reason, format::duration(seconds))
            }
            None => outcome.reason.clone(),
        },
    }
}

fn uncached(outcomes: &[StageOutcome]) -> impl Iterator<Item = &StageOutcome> {
    outcomes.iter().filter(|outcome| outcome.record.is_none())
}

/// Returns a clause that says how long the uncached stages took when they last ran, if any did.
fn time_estimate(outcomes: &[StageOutcome]) -> String {
    let times: Vec<f64> = uncached(outcomes).filter_map(|outcome| outcome.last_seconds).collect();
    let total = format::duration(times.iter().sum());
    match times.len() {
        0 => String::new(),
        known if known == uncached(outcomes).count() => format!("; these took {total} last time"),
        known => format!("; {known} of these took {total} last time"),
    }
}

/// Returns a line for each file that a run would read, each host that it would send rows to, and
/// each program that it would start.
fn external_access_lines(outcomes: &[StageOutcome]) -> IndexSet<String> {
    let mut file_lines = IndexSet::new();
    let mut host_lines = IndexSet::new();
    let mut command_lines = IndexSet::new();
    for outcome in uncached(outcomes) {
        let Some(access) = &outcome.external_access else { continue };
        // A model's files are listed once, as the folder that holds them.
        let is_model = outcome.op == "model.load" && access.files.len() > 1;
        for file in &access.files {
            let location = match file.rsplit_once('/') {
                Some((folder, _)) if is_model => folder,
                _ => file,
            };
            file_lines.insert(format!("reads {location}"));
        }
        for destination in &access.hosts {
            let mut line = format!("sends rows to {}", destination.host);
            if let Some(variable) = &destination.key_env {
                line += &format!(", with the key in {variable}");
            }
            if destination.needs_permission {
                line += &format!(", only if run with --allow-host {}", destination.host);
            }
            host_lines.insert(line);
        }
        for command in &access.commands {
            let command = command_line(command);
            command_lines.insert(format!("runs {command}, only with --allow-commands"));
        }
    }
    file_lines.extend(host_lines);
    file_lines.extend(command_lines);
    file_lines
}
