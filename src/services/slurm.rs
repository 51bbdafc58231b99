//! Submits, lists and cancels Slurm jobs by running `sbatch`, `squeue` and `scancel`.
//!
//! `sacct` is not used, because it is often absent or down.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

/// The states of a job that the cluster ended, although it neither failed nor was cancelled.
const INTERRUPTED_STATES: [&str; 4] = ["TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"];
const OTHER_FINAL_STATES: [&str; 6] =
    ["COMPLETED", "CANCELLED", "FAILED", "OUT_OF_MEMORY", "DEADLINE", "REVOKED"];

/// A job as `squeue` lists it.
#[derive(Clone)]
pub struct SlurmJob {
    pub id: u64,
    pub state: String,
    pub node: String,
    /// Why the job is pending.
    pub reason: String,
    pub name: String,
}

/// The result of one call of `squeue`.
struct QueueListing {
    requested_at: Instant,
    /// The jobs, or the error as text so that it can be cloned.
    jobs: Result<Arc<[SlurmJob]>, String>,
}

/// A client for Slurm's commands, which all the stages of a run share.
pub struct SlurmClient {
    /// The user's flags, which are passed to every `sbatch`.
    sbatch_flags: Vec<String>,
    /// The latest listing is kept, so that one call of `squeue` serves all the waiting stages.
    latest_listing: Mutex<Option<QueueListing>>,
    has_answered: AtomicBool,
}

impl SlurmJob {
    /// Returns whether the job ended through a time limit, preemption or a node's failure.
    pub fn was_interrupted(&self) -> bool {
        INTERRUPTED_STATES.contains(&self.state.as_str())
    }

    pub fn has_ended(&self) -> bool {
        self.was_interrupted() || OTHER_FINAL_STATES.contains(&self.state.as_str())
    }

    /// Parses a line in the `--format` that `QueueListing::request` asks for.
    fn parse(line: &str) -> Option<Self> {
        let mut fields = line.splitn(5, '|').map(str::to_owned);
        let id = fields.next()?.trim().parse().ok()?;
        Some(Self {
            id,
            state: fields.next()?,
            node: fields.next()?,
            reason: fields.next()?,
            name: fields.next()?,
        })
    }
}

impl QueueListing {
    fn request() -> Self {
        let flags = ["--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%N|%r|%j"];
        let requested_at = Instant::now();
        let jobs = match run_command("squeue", flags, "") {
            Ok(stdout) => Ok(stdout.lines().filter_map(SlurmJob::parse).collect()),
            Err(error) => Err(format!("{error:#}")),
        };
        Self { requested_at, jobs }
    }
}

impl SlurmClient {
    pub fn new(sbatch_flags: Vec<String>) -> Self {
        Self {
            sbatch_flags,
            latest_listing: Mutex::default(),
            has_answered: AtomicBool::new(false),
        }
    }

    /// Returns whether `squeue` has succeeded at least once.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Submits `script` and returns its job id. `flags` override the user's own.
    pub fn submit(&self, flags: &[String], script: &str) -> Result<u64> {
        let arguments =
            self.sbatch_flags.iter().chain(flags).map(String::as_str).chain(["--parsable"]);
        let stdout = run_command("sbatch", arguments, script)?;
        // A site may print lines of its own first. The last line is `ID` or `ID;CLUSTER`.
        let id = stdout.lines().last().and_then(|line| line.split(';').next()?.trim().parse().ok());
        id.with_context(|| format!("sbatch gave no job id, but said: {stdout}"))
    }

    /// Returns this user's jobs as they were at some time after `since`. Slurm goes on listing a job
    /// for some minutes after it ends.
    pub fn jobs(&self, since: Instant) -> Result<Arc<[SlurmJob]>> {
        let mut latest = self.latest_listing.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|listing| listing.requested_at < since);
        let listing = latest.get_or_insert_with(QueueListing::request);
        self.has_answered.fetch_or(listing.jobs.is_ok(), Ordering::Relaxed);
        listing.jobs.clone().map_err(|error| anyhow!(error))
    }

    pub fn cancel(&self, id: u64) -> Result<()> {
        run_command("scancel", [id.to_string().as_str()], "").map(drop)
    }
}

/// Runs one of Slurm's commands with `input` on its stdin, and returns its stdout.
fn run_command<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a str>,
    input: &str,
) -> Result<String> {
    let mut command = Command::new(program);
    // These variables set default filters, which would hide some of our jobs.
    let is_filter = |name: &str| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(is_filter) {
            command.env_remove(name);
        }
    }
    // The command gets its own process group, so that Ctrl-C cannot kill `sbatch` after it has
    // submitted a job but before it has printed the id.
    command.args(arguments).process_group(0);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| {
        format!(
            "`{program}` cannot be run here; \
             use --executor slurm on a node that has Slurm's commands"
        )
    })?;
    if let Some(mut stdin) = child.stdin.take() {
        // If the command exits without reading, its stderr says more than the broken pipe would.
        let _ = stdin.write_all(input.as_bytes());
    }
    let output = child.wait_with_output()?;
    let stderr = String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ");
    ensure!(output.status.success(), "`{program}` failed: {stderr}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
