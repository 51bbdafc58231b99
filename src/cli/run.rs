use std::io::Write;
use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::anyhow;

use super::display;
use super::failure::Failure;
use super::progress::Progress;
use super::project::{Project, Selection};
use crate::engine::{Engine, Options, Status};
use crate::model::network::Device;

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
    /// Where models run: auto, cpu, cuda:N, or portable (the GPU's code on the CPU)
    #[arg(long, default_value = "auto")]
    device: Device,
    /// After a stage fails, still run those that do not need it
    #[arg(long, short)]
    keep_going: bool,
    /// Download nothing
    #[arg(long)]
    offline: bool,
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments { project, selection, jobs, threads, device, keep_going, offline } = arguments;
    let (workflow, store, start) = (project.workflow()?, project.store()?, Instant::now());
    let (targets, force) = selection.resolve(&workflow)?;
    let progress = Progress::new(&workflow);
    progress.exit_on_interrupt();
    let options = Options { force, jobs, threads, keep_going, offline, device: device.to_string() };
    let engine = Engine::new(&workflow, &store, &progress, options);
    let outcomes = engine.run(&targets)?;

    let summary = format!(
        "{} in {}",
        display::tally(&outcomes),
        display::duration(start.elapsed().as_secs_f64())
    );
    let has_failed = outcomes.iter().any(|outcome| outcome.status == Status::Failed);
    if !has_failed {
        progress.say(&summary);
    }
    let mut out = std::io::stdout();
    if selection.json {
        writeln!(out, "{}", display::json(&outcomes))?;
    }
    for outcome in outcomes.iter().filter(|_| !selection.json) {
        let step = &workflow.steps[workflow.find(&outcome.name).map_err(Failure::Usage)?];
        for (output, record) in
            step.outputs.iter().filter(|output| output.is_summary).zip(&outcome.record)
        {
            let rows = engine.table(&step.name, &record.outputs[&*output.name])?.collect(Ok)?;
            writeln!(out, "\n{}\n{}", step.name, display::table(&rows))?;
        }
    }
    if has_failed { Err(anyhow!(summary).into()) } else { Ok(()) }
}
