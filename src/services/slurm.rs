//! Submits, lists and cancels Slurm jobs by running `sbatch`, `squeue` and `scancel`.
//!
//! `sacct` is not used, because it is often absent or down.

use std::io::{Read, Write};
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};

/// How long one of Slurm's commands may take.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(120);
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
    /// `--clusters=NAME` if the jobs go to another cluster, which every other command is then given.
    cluster_flag: Option<String>,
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
    fn request(cluster_flag: Option<&str>) -> Self {
        let flags = ["--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%N|%r|%j"];
        let requested_at = Instant::now();
        let jobs =
            match run_command("squeue", flags.into_iter().chain(cluster_flag), "", COMMAND_TIMEOUT)
            {
                Ok(stdout) => Ok(stdout.lines().filter_map(SlurmJob::parse).collect()),
                Err(error) => Err(format!("{error:#}")),
            };
        Self { requested_at, jobs }
    }
}

impl SlurmClient {
    /// Fails if the flags or the environment leave it to Slurm to choose among several clusters.
    pub fn new(sbatch_flags: Vec<String>) -> Result<Self> {
        let from_environment = || {
            ["SBATCH_CLUSTERS", "SLURM_CLUSTERS"].iter().find_map(|name| std::env::var(name).ok())
        };
        let cluster =
            named_cluster(&sbatch_flags).or_else(from_environment).filter(|name| !name.is_empty());
        if let Some(names) = &cluster {
            ensure!(
                !names.contains(',') && names != "all",
                "jobs can be followed on one cluster, and `{names}` is several; name one"
            );
        }
        Ok(Self {
            sbatch_flags,
            cluster_flag: cluster.map(|name| format!("--clusters={name}")),
            latest_listing: Mutex::default(),
            has_answered: AtomicBool::new(false),
        })
    }

    /// Returns whether `squeue` has succeeded at least once.
    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// Submits `script` and returns its job id. `flags` override the user's own.
    pub fn submit(&self, flags: &[String], script: &str) -> Result<u64> {
        let arguments =
            self.sbatch_flags.iter().chain(flags).map(String::as_str).chain(["--parsable"]);
        let stdout = run_command("sbatch", arguments, script, COMMAND_TIMEOUT)?;
        // A site may print lines of its own first. The last line is `ID` or `ID;CLUSTER`.
        let id = stdout.lines().last().and_then(|line| line.split(';').next()?.trim().parse().ok());
        id.with_context(|| format!("sbatch gave no job id, but said: {stdout}"))
    }

    /// Returns this user's jobs as they were at some time after `since`. Slurm goes on listing a job
    /// for some minutes after it ends.
    pub fn jobs(&self, since: Instant) -> Result<Arc<[SlurmJob]>> {
        let mut latest = self.latest_listing.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|listing| listing.requested_at < since);
        let listing =
            latest.get_or_insert_with(|| QueueListing::request(self.cluster_flag.as_deref()));
        self.has_answered.fetch_or(listing.jobs.is_ok(), Ordering::Relaxed);
        listing.jobs.clone().map_err(|error| anyhow!(error))
    }

    pub fn cancel(&self, id: u64) -> Result<()> {
        let id = id.to_string();
        let arguments = self.cluster_flag.as_deref().into_iter().chain([id.as_str()]);
        run_command("scancel", arguments, "", COMMAND_TIMEOUT).map(drop)
    }
}

/// Returns the value of the last `--clusters` or `-M` among the flags for `sbatch`.
fn named_cluster(flags: &[String]) -> Option<String> {
    flags.iter().enumerate().rev().find_map(|(index, flag)| {
        let (name, value) = match flag.strip_prefix("-M") {
            Some(value) => ("--clusters", value),
            None => flag.split_once('=').unwrap_or((flag, "")),
        };
        let value = if value.is_empty() { flags.get(index + 1)? } else { value };
        ["--clusters", "--cluster"].contains(&name).then(|| value.trim().to_owned())
    })
}

/// Runs one of Slurm's commands with `input` on its stdin, and returns its stdout.
fn run_command<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a str>,
    input: &str,
    timeout: Duration,
) -> Result<String> {
    let mut command = Command::new(program);
    // These variables set default filters, which would hide some jobs.
    let is_filter = |name: &str| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(is_filter) {
            command.env_remove(name);
        }
    }
    // The command gets its own process group, so that Ctrl-C cannot kill `sbatch` after it has
    // submitted a job but before it has printed the id.
    crate::platform::shield_from_ctrl_c(command.args(arguments));
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| {
        format!(
            "`{program}` cannot be run here; \
             use --executor slurm on a node that has Slurm's commands"
        )
    })?;
    let (stdin, stdout, stderr) = (child.stdin.take(), child.stdout.take(), child.stderr.take());
    let input = input.to_owned();
    // If the command exits without reading, its stderr says more than the broken pipe would.
    std::thread::spawn(move || stdin.map(|mut stdin| stdin.write_all(input.as_bytes())));
    let (stdout, stderr) = (read_in_background(stdout), read_in_background(stderr));
    let start = Instant::now();
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > timeout {
            child.kill()?;
            child.wait()?;
            bail!("`{program}` gave no answer in {}", humantime::format_duration(timeout));
        }
        std::thread::sleep(Duration::from_millis(5));
    };
    let [stdout, stderr] =
        [stdout, stderr].map(|text| text.recv_timeout(timeout).unwrap_or_default());
    ensure!(status.success(), "`{program}` failed: {}", stderr.trim().replace('\n', "; "));
    Ok(stdout)
}

/// Reads a pipe to its end on another thread, so that a full one cannot block the command.
fn read_in_background(pipe: Option<impl Read + Send + 'static>) -> mpsc::Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = vec![];
        pipe?.read_to_end(&mut bytes).ok()?;
        sender.send(String::from_utf8_lossy(&bytes).into_owned()).ok()
    });
    receiver
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_that_hangs_is_given_up() {
        let error = run_command("sleep", ["600"], "", Duration::from_millis(50)).unwrap_err();
        assert_eq!(error.to_string(), "`sleep` gave no answer in 50ms");
    }

    #[test]
    fn a_cluster_is_found_in_each_spelling() {
        let cluster =
            |flags: &str| named_cluster(&flags.split(' ').map(str::to_owned).collect::<Vec<_>>());
        for flags in ["--clusters=b", "--clusters b", "-Mb", "-M b --mem=1G", "-Ma --cluster=b"] {
            assert_eq!(cluster(flags).as_deref(), Some("b"), "{flags}");
        }
        assert_eq!(cluster("--cluster-constraint=b --exclusive"), None);
    }
}
