use std::io::Write;
use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use serde_json::json;

use super::display;
use super::failure::Failure;
use super::locked;
use super::progress::Progress;
use super::project::{Project, Reach, Selection};
use crate::engine::{Engine, RunOptions, StageOutcome, StageStatus, Workflow};
use crate::report::format;
use crate::services::slurm::Slurm;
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
    #[command(flatten)]
    cluster: Cluster,
}

#[derive(clap::Args)]
#[command(next_help_heading = "On a cluster")]
struct Cluster {
    /// With slurm, each stage that uses a model or has `resources` is a job, and --jobs limits them [default: 64 at once]
    #[arg(long, default_value = "local")]
    executor: Executor,
    /// The partition for the jobs, as SBATCH_PARTITION
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    /// The account for the jobs, as SBATCH_ACCOUNT
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// One more flag for sbatch, such as --sbatch=--cpus-per-task=8. A stage's `resources` win over it
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    sbatch: Vec<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Executor {
    Local,
    Slurm,
}

impl Cluster {
    fn slurm(self) -> Result<Option<Slurm>, Failure> {
        let named = [("partition", self.partition), ("account", self.account)];
        let named =
            named.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value?)));
        let flags = Vec::from_iter(named.chain(self.sbatch));
        match self.executor {
            Executor::Slurm
                if flags
                    .iter()
                    .any(|flag| flag.starts_with("-M") || flag.starts_with("--clusters")) =>
            {
                Err(Failure::Usage(
                    "jobs on another cluster could not be followed; run this on that cluster"
                        .to_owned(),
                ))
            }
            Executor::Slurm => Ok(Some(Slurm::new(flags))),
            Executor::Local if flags.is_empty() => Ok(None),
            Executor::Local => Err(Failure::Usage(
                "--partition, --account and --sbatch need --executor slurm".to_owned(),
            )),
        }
    }
}

pub fn run(arguments: Arguments) -> Result<(), Failure> {
    let Arguments {
        project,
        selection,
        jobs,
        threads,
        keep_going,
        checkpoint_every,
        reach,
        cluster,
    } = arguments;
    let (workflow, store, start) =
        (project.workflow_within(reach.offline)?, project.store()?, Instant::now());
    let (targets, force) = selection.resolve(&workflow)?;
    let progress = Progress::new(&workflow);
    let is_last = |index: usize| workflow.graph.readers(index).next().is_none();
    let wanted = targets
        .iter()
        .copied()
        .filter(|&index| !selection.stages.is_empty() || is_last(index))
        .collect();
    let slurm = cluster.slurm()?;
    let options = RunOptions {
        force,
        wanted,
        slurm,
        jobs,
        threads,
        keep_going,
        checkpoint_every,
        ..reach.options(&project)
    };
    let device = options.device.clone();
    let interrupt = options.interrupt.clone();
    progress.exit_on_interrupt(interrupt.clone())?;
    let _attending = store.attend(|| progress.say("waiting for `tunegraph cache gc` to end"));
    let engine = Engine::new(&workflow, &store, &progress, options);
    locked::refuse_drift(&engine, &targets)?;
    locked::adopt(&engine, &store, &project);
    let mut journal = store.begin_run(&Start {
        force: selection.force.clone(),
        device,
        ..project.start(&workflow, &store, &selection.stages)
    });
    let mut outcomes = engine.run(&targets, &mut journal)?;
    if interrupt.is_requested() {
        return Err(Failure::Interrupted);
    }

    let seconds = start.elapsed().as_secs_f64();
    let number = journal.end(seconds);
    let number =
        number.map_err(|error| progress.say(&format!("this run left no record: {error:#}"))).ok();
    let named = number.map(|number| format!(" (run {number})")).unwrap_or_default();
    let remote =
        Some(outcomes.iter().filter(|outcome| outcome.remote).count()).filter(|&count| count > 0);
    let remote = remote.map(|count| format!("; {count} from the remote")).unwrap_or_default();
    let summary =
        format!("{} in {}{named}{remote}", format::statuses(&outcomes), format::duration(seconds));
    let has_failed = outcomes.iter().any(|outcome| outcome.status == StageStatus::Failed);
    if !has_failed {
        progress.say(&summary);
    }
    if let Some(lock) = workflow
        .locked
        .as_ref()
        .filter(|lock| lock.is_binding() && outcomes.iter().any(|outcome| outcome.record.is_some()))
    {
        lock.judge(&workflow, &mut outcomes);
        progress.say(&locked::comparison(lock, &outcomes)?);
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
    outcomes: &[StageOutcome],
) -> Result<Vec<(String, Vec<Row>)>> {
    let mut groups: IndexMap<&str, Vec<(&str, Vec<Row>)>> = IndexMap::new();
    for outcome in outcomes {
        let Some(step) = workflow.stage_named(&outcome.name) else { continue };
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
