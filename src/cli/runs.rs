use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::display;
use super::failure::Failure;
use super::project::Cache;
use crate::report::format;
use crate::store::Store;
use crate::store::runs::{Entry, Run};
use crate::table::to_row;

/// Enough of a key for `pin`, and of a commit for git.
pub const SHORT_HASH: usize = 12;

/// List past runs, or describe one
#[derive(clap::Args)]
pub struct Arguments {
    /// A run's number, or a pipeline file for only its runs
    #[arg(value_name = "NUMBER|FILE")]
    which: Option<String>,
    /// The most runs to list, the newest last
    #[arg(long, short = 'n', value_name = "N", default_value = "20")]
    limit: usize,
    /// Print JSON, with every stage's parameters and metrics
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    cache: Cache,
}

pub fn runs(Arguments { which, limit, json, cache }: Arguments) -> Result<(), Failure> {
    let mut out = std::io::stdout();
    if let Some(number) = which.as_ref().and_then(|which| which.parse().ok()) {
        let run = find(&cache.existing(None)?, number)?;
        return Ok(writeln!(
            out,
            "{}",
            if json { format!("{:#}", json!(run)) } else { describe(&run)? }
        )?);
    }
    let file = which.map(PathBuf::from);
    let store = cache.existing(file.as_deref())?;
    let pipeline = file.map(|file| store.path_from_here(&file));
    let wanted =
        store.runs().filter(|run| pipeline.iter().all(|path| *path == *run.start.pipeline));
    let mut runs = Vec::from_iter(wanted.take(limit));
    runs.reverse();
    if json {
        return Ok(writeln!(out, "{:#}", json!({"runs": runs}))?);
    }
    let rows = runs.iter().map(|run| {
        to_row(json!({"run": run.number, "started (UTC)": started(run), "command": command(run), "result": result(run)}))
    });
    let rows = rows.collect::<Result<Vec<_>, _>>()?;
    Ok(writeln!(
        out,
        "{}",
        if rows.is_empty() { "no runs".to_owned() } else { display::table(&rows) }
    )?)
}

pub fn find(store: &Store, number: usize) -> Result<Run, Failure> {
    match store.run_numbers().contains(&number) {
        true => Ok(store.run(number)?),
        false => {
            Err(Failure::Usage(format!("there is no run {number}; `tunegraph runs` lists them")))
        }
    }
}

pub fn short(hash: &str) -> String {
    hash.chars().take(SHORT_HASH).collect()
}

fn started(run: &Run) -> String {
    run.start.started.replace('T', " ").chars().take("2000-01-01 00:00".len()).collect()
}

fn command(run: &Run) -> String {
    let flagged = [("--set", &run.start.set), ("--force", &run.start.force)];
    let flags = flagged
        .into_iter()
        .flat_map(|(flag, values)| values.iter().map(move |value| format!("{flag} {value}")));
    let words = [&run.start.pipeline].into_iter().chain(&run.start.targets).cloned();
    Vec::from_iter(words.chain(flags)).join(" ")
}

fn word(stage: &Entry) -> String {
    if stage.pinned { "pinned".to_owned() } else { stage.status.clone() }
}

fn result(run: &Run) -> String {
    let tally = format::tally(run.stages.iter().map(word));
    match run.seconds {
        Some(seconds) => format!("{tally} in {}", format::duration(seconds)),
        None => format!("{tally}, unfinished").trim_start_matches(", ").to_owned(),
    }
}

/// What is known of a run as a whole.
pub fn overview(run: &Run) -> [(&'static str, String); 6] {
    [
        ("command", command(run)),
        ("started (UTC)", started(run)),
        ("result", result(run)),
        ("commit", run.start.commit.as_deref().map_or("none".to_owned(), short)),
        ("tunegraph", run.start.version.clone()),
        ("device", run.start.device.clone()),
    ]
}

fn describe(run: &Run) -> anyhow::Result<String> {
    let rows = run.stages.iter().map(|stage| {
        let has_run = stage.status != "cached";
        to_row(json!({
            "stage": stage.name,
            "status": word(stage),
            "key": stage.key.map(|key| short(&key.to_string())),
            "time": has_run.then(|| format::duration(stage.seconds)),
            "why": stage.error.as_ref().or(has_run.then_some(&stage.reason)),
        }))
    });
    let table = display::table(&rows.collect::<Result<Vec<_>, _>>()?);
    Ok(format!("{}\n\n{table}", display::pairs(overview(run))).trim_end().to_owned())
}
