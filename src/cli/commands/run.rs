//! `tunegraph run` brings a pipeline's stages up to date, and prints a summary.

use std::collections::BTreeSet;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use indexmap::IndexMap;
use serde_json::json;

use crate::cli::args::{PipelineArgs, RuntimeArgs, StageSelectionArgs};
use crate::cli::command_error::CommandError;
use crate::cli::progress::{ProgressPrinter, WAITING_FOR_GC};
use crate::cli::{diagnostics, history, lock_comparison, lock_file, terminal};
use crate::engine::{Engine, RunOptions, StageOutcome, StageStatus, Workflow};
use crate::report::format;
use crate::services::slurm::SlurmClient;
use crate::store::runs::RunHeader;
use crate::table::{Row, to_row};

/// Run a pipeline, reusing the cached result of every stage that has not changed
///
/// A stage runs only if the cache has no result for its current parameters, inputs and source
/// files. If a run is interrupted, the same command resumes it.
///
/// The exit status is 0 on success, 1 if a stage failed, 2 for a mistake in the file or the
/// arguments, and 130 after an interrupt.
#[derive(clap::Args)]
pub struct RunArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    #[command(flatten)]
    selection: StageSelectionArgs,
    /// Print each stage's status, metrics and output paths as one JSON object
    #[arg(long)]
    json: bool,
    /// The number of stages to run at once, which share the threads evenly [default: one stage that
    /// uses a model, or several that do not]
    #[arg(long, short, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// The total number of threads for all stages [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// After a stage fails, keep running the stages that do not depend on it
    #[arg(long, short)]
    keep_going: bool,
    /// Allow stages to start the programs that the pipeline names, which can do anything that you
    /// can. `tunegraph plan` lists them
    #[arg(long)]
    allow_commands: bool,
    /// How often a training stage saves a checkpoint, such as 30s or 10m. With 0s, it saves after
    /// every step
    #[arg(long, value_name = "TIME", default_value = "2m", value_parser = humantime::parse_duration)]
    checkpoint_every: Duration,
    /// Write each training stage's curves to this folder as it goes, for TensorBoard
    #[arg(long, value_name = "DIR")]
    tensorboard: Option<PathBuf>,
    #[command(flatten)]
    runtime: RuntimeArgs,
    #[command(flatten)]
    cluster: ClusterArgs,
}

/// The arguments for running stages as Slurm jobs.
#[derive(clap::Args)]
#[command(next_help_heading = "On a cluster")]
struct ClusterArgs {
    /// Where stages run. With slurm, --jobs limits how many jobs are submitted at once, and is 64
    /// unless set
    #[arg(long, default_value = "local")]
    executor: Executor,
    /// The Slurm partition to submit jobs to. Setting SBATCH_PARTITION does the same
    #[arg(long, value_name = "NAME")]
    partition: Option<String>,
    /// The Slurm account to charge jobs to. Setting SBATCH_ACCOUNT does the same
    #[arg(long, value_name = "NAME")]
    account: Option<String>,
    /// An extra flag for sbatch, such as --sbatch=--cpus-per-task=8. A stage's `resources` override
    /// it. May be repeated
    #[arg(long, value_name = "FLAG", allow_hyphen_values = true)]
    sbatch: Vec<String>,
}

/// The values of `--executor`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum Executor {
    /// Run every stage in this process
    Local,
    /// Submit each stage that uses a model or has `resources` as a Slurm job
    Slurm,
}

pub fn cmd_run(args: &RunArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow_offline_if(args.runtime.offline)?;
    diagnostics::print_warnings(&workflow);
    let store = args.pipeline.store()?;
    let start = Instant::now();
    let selected = args.selection.resolve(&workflow)?;
    let progress = ProgressPrinter::new(&workflow);
    let options = RunOptions {
        force: selected.forced,
        needed_locally: stages_needed_locally(args, &workflow, &selected.targets),
        slurm: args.cluster.slurm()?,
        jobs: args.jobs,
        threads: args.threads,
        keep_going: args.keep_going,
        allow_commands: args.allow_commands,
        needs_current_versions: true,
        checkpoint_every: args.checkpoint_every,
        tensorboard: args.tensorboard.clone(),
        ..args.runtime.run_options(&args.pipeline)
    };
    let device = options.device.clone();
    let interrupt = options.interrupt.clone();
    progress.exit_on_interrupt(interrupt.clone())?;

    let _gc_guard = store.lock_shared(|| progress.print_line(WAITING_FOR_GC));
    let engine = Engine::new(&workflow, &store, &progress, options);
    lock_file::ensure_no_drift(&engine, &selected.targets)?;
    if let Some(refusal) = engine.refusal_of_commands(&selected.targets) {
        return Err(CommandError::Usage(refusal));
    }
    args.pipeline.adopt_lock(&engine, &store);
    let mut journal = store.begin_run(&RunHeader {
        force: args.selection.force.clone(),
        device,
        ..history::run_header(&args.pipeline.file, &workflow, &store, &args.selection.stages)
    });
    let mut outcomes = engine.run(&selected.targets, &mut journal)?;
    if interrupt.is_requested() {
        return Err(CommandError::Interrupted);
    }

    if let Err(error) = outcomes.iter().try_for_each(|outcome| engine.write_stored_curves(outcome))
    {
        progress.print_line(&format!("not all curves were written for TensorBoard: {error:#}"));
    }

    let seconds = start.elapsed().as_secs_f64();
    let run_number = journal
        .finish(seconds)
        .inspect_err(|error| progress.print_line(&format!("this run left no record: {error:#}")))
        .ok();
    let summary = summary_line(&outcomes, seconds, run_number);
    let has_failed = outcomes.iter().any(|outcome| outcome.status == StageStatus::Failed);
    if !has_failed {
        progress.print_line(&summary);
    }
    if let Some(locked) = workflow.binding_lock()
        && outcomes.iter().any(|outcome| outcome.record.is_some())
    {
        locked.add_verdicts(&workflow, &mut outcomes);
        progress.print_line(&lock_comparison::describe(locked, &outcomes)?);
    }

    let print_results = || -> anyhow::Result<()> {
        let mut out = std::io::stdout();
        if args.json {
            writeln!(out, "{:#}", json!({"run": run_number, "stages": outcomes}))?;
        } else {
            for table in summary_tables(&workflow, &engine, &outcomes)? {
                writeln!(out, "\n{}\n{}", table.title, terminal::table(&table.rows))?;
            }
        }
        Ok(())
    };
    // A closed pipe counts as success, so it must not hide a failed stage.
    let printed = print_results();
    if has_failed { Err(anyhow!(summary).into()) } else { Ok(printed?) }
}

impl ClusterArgs {
    /// Returns the Slurm client with its flags for `sbatch`, or `None` for a local run.
    fn slurm(&self) -> Result<Option<SlurmClient>, CommandError> {
        let mut flags = vec![];
        if let Some(partition) = &self.partition {
            flags.push(format!("--partition={partition}"));
        }
        if let Some(account) = &self.account {
            flags.push(format!("--account={account}"));
        }
        flags.extend(self.sbatch.iter().cloned());
        match self.executor {
            Executor::Slurm => SlurmClient::new(flags)
                .map(Some)
                .map_err(|error| CommandError::Usage(error.to_string())),
            Executor::Local if flags.is_empty() => Ok(None),
            Executor::Local => Err(CommandError::Usage(
                "--partition, --account and --sbatch need --executor slurm".to_owned(),
            )),
        }
    }
}

/// Returns the targets whose files must be fetched if a remote cache has them. They are the stages
/// that the user named, or else those that no other stage reads.
fn stages_needed_locally(
    args: &RunArgs,
    workflow: &Workflow,
    targets: &[usize],
) -> BTreeSet<usize> {
    let are_named = !args.selection.stages.is_empty();
    let is_last = |index: usize| workflow.graph.dependents(index).next().is_none();
    targets.iter().copied().filter(|&index| are_named || is_last(index)).collect()
}

/// Returns a line such as `2 ran, 5 cached in 12s (run 7); 3 from the remote`.
fn summary_line(outcomes: &[StageOutcome], seconds: f64, run_number: Option<usize>) -> String {
    let mut line = format!("{} in {}", format::status_tally(outcomes), format::duration(seconds));
    if let Some(number) = run_number {
        line += &format!(" (run {number})");
    }
    let from_remote = outcomes.iter().filter(|outcome| outcome.remote).count();
    if from_remote > 0 {
        line += &format!("; {from_remote} from the remote");
    }
    line
}

/// A short table of results that is printed at the end of a run.
struct SummaryTable<'a> {
    /// The name of a stage, or of the operator if the table joins several stages.
    title: &'a str,
    rows: Vec<Row>,
}

/// Returns the outputs that their operators mark as summaries. The one-row summaries of stages with
/// the same operator are joined into one table, with a `stage` column.
fn summary_tables<'a>(
    workflow: &'a Workflow,
    engine: &Engine,
    outcomes: &[StageOutcome],
) -> Result<Vec<SummaryTable<'a>>> {
    let mut groups: IndexMap<&str, Vec<SummaryTable>> = IndexMap::new();
    for outcome in outcomes {
        let Some(stage) = workflow.stage_named(&outcome.name) else { continue };
        let Some(record) = &outcome.record else { continue };
        let Some(output) = stage.outputs.iter().find(|output| output.is_summary) else { continue };
        let rows = engine.table(&stage.name, &record.outputs[&*output.name])?.collect(Ok)?;
        let group = if rows.len() == 1 { outcome.op } else { &stage.name };
        groups.entry(group).or_default().push(SummaryTable { title: &stage.name, rows });
    }

    let mut joined = vec![];
    for (title, mut tables) in groups {
        if tables.len() == 1 {
            joined.append(&mut tables);
            continue;
        }
        let mut rows = vec![];
        for table in tables {
            let mut row = to_row(json!({"stage": table.title}))?;
            row.extend(table.rows.into_iter().flatten());
            rows.push(row);
        }
        joined.push(SummaryTable { title, rows });
    }
    Ok(joined)
}
