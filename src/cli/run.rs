use std::io::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use serde_json::json;

use super::display;
use super::failure::Failure;
use super::progress::Progress;
use super::project::{Project, Reach, Selection};
use crate::engine::{Engine, Options, Outcome, Status, Workflow};
use crate::report::format;
use crate::store::runs::Start;
use crate::table::{Row, to_row};

/// Run the stages that are stale
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    #[command(flatten)]
    selection: Selection,
    /// Stages that run at once, sharing the threads evenly [default: one that uses a model, or several that do not]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Threads for all stages together [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// After a stage fails, still run those that do not need it
    #[arg(long, short)]
    keep_going: bool,
    /// The time between a training stage's checkpoints. 0s saves after every step
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    checkpoint_every: Duration,
    #[command(flatten)]
    reach: Reach,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { project, selection, jobs, threads, keep_going, checkpoint_every, reach } =
        arguments;
    let (workflow, store, start) = (project.workflow()?, project.store()?, Instant::now());
    let (targets, force) = selection.resolve(&workflow)?;
    let progress = Progress::new(&workflow);
    let options = Options { force, jobs, threads, keep_going, checkpoint_every, ..reach.options() };
    let interrupt = options.interrupt.clone();
    progress.exit_on_interrupt(interrupt.clone());
    let _attending = store.attend(|| progress.say("waiting for `tunegraph cache gc` to end"));
    let mut journal = store.begin_run(&Start {
        pipeline: store.path_from_here(&project.file).to_string_lossy().into_owned(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        targets: selection.stages.clone(),
        set: project.public_overrides(),
        force: selection.force.clone(),
        device: options.device.clone(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        commit: project.commit(),
    });
    let engine = Engine::new(&workflow, &store, &progress, options);
    let outcomes = engine.run(&targets, &mut journal)?;
    if interrupt.is_requested() {
        return Err(Failure::Interrupted);
    }

    let seconds = start.elapsed().as_secs_f64();
    let number = journal.end(seconds);
    let number =
        number.map_err(|error| progress.say(&format!("this run left no record: {error:#}"))).ok();
    let named = number.map(|number| format!(" (run {number})")).unwrap_or_default();
    let summary =
        format!("{} in {}{named}", format::statuses(&outcomes), format::duration(seconds));
    let has_failed = outcomes.iter().any(|outcome| outcome.status == Status::Failed);
    if !has_failed {
        progress.say(&summary);
    }
    let mut out = std::io::stdout();
    if selection.json {
        writeln!(out, "{:#}", json!({"run": number, "stages": outcomes}))?;
    } else {
        for (title, rows) in summaries(&workflow, &engine, &outcomes)? {
            writeln!(out, "\n{title}\n{}", display::table(&rows))?;
        }
    }
    if has_failed { Err(anyhow!(summary).into()) } else { Ok(()) }
}

/// The short tables that are worth printing. Those of one row each, from one operator, are joined.
fn summaries(
    workflow: &Workflow,
    engine: &Engine,
    outcomes: &[Outcome],
) -> Result<Vec<(String, Vec<Row>)>> {
    let mut groups: IndexMap<&str, Vec<(&str, Vec<Row>)>> = IndexMap::new();
    for outcome in outcomes {
        let Some(step) = workflow.step(&outcome.name) else { continue };
        for (output, record) in
            step.outputs.iter().filter(|output| output.is_summary).zip(&outcome.record)
        {
            let rows = engine.table(&step.name, &record.outputs[&*output.name])?.collect(Ok)?;
            let group = if rows.len() == 1 { outcome.op } else { &step.name };
            groups.entry(group).or_default().push((&step.name, rows));
        }
    }
    let joined = groups.into_iter().map(|(group, mut tables)| {
        if let [(stage, rows)] = &mut tables[..] {
            return Ok((stage.to_string(), std::mem::take(rows)));
        }
        let rows = tables.into_iter().map(|(stage, rows)| {
            Ok(to_row(json!({"stage": stage}))?
                .into_iter()
                .chain(rows.into_iter().flatten())
                .collect())
        });
        Ok((group.to_owned(), rows.collect::<Result<_>>()?))
    });
    joined.collect()
}
