//! Slurm, through `sbatch`, `squeue` and `scancel`. Not `sacct`, which is often absent or down.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result, anyhow, ensure};

/// The states of a job that has ended through no fault of its own, and no one's wish.
const CUT_SHORT: [&str; 4] = ["TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"];
const OTHER_ENDS: [&str; 6] =
    ["COMPLETED", "CANCELLED", "FAILED", "OUT_OF_MEMORY", "DEADLINE", "REVOKED"];

#[derive(Clone)]
pub struct Listed {
    pub id: u64,
    pub state: String,
    pub node: String,
    /// Why it waits.
    pub reason: String,
    pub name: String,
}

type Listing = Result<Arc<[Listed]>, String>;

pub struct Slurm {
    /// The user's own, for every `sbatch`.
    flags: Vec<String>,
    /// One answer of `squeue` serves all the stages that wait, with when it was asked for.
    queue: Mutex<Option<(Instant, Listing)>>,
    has_answered: AtomicBool,
}

impl Listed {
    pub fn is_cut_short(&self) -> bool {
        CUT_SHORT.contains(&&*self.state)
    }

    pub fn has_ended(&self) -> bool {
        self.is_cut_short() || OTHER_ENDS.contains(&&*self.state)
    }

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

impl Slurm {
    pub fn new(flags: Vec<String>) -> Self {
        Self { flags, queue: Mutex::default(), has_answered: AtomicBool::new(false) }
    }

    pub fn has_answered(&self) -> bool {
        self.has_answered.load(Ordering::Relaxed)
    }

    /// These `flags` win over the user's.
    pub fn submit(&self, flags: &[String], script: &str) -> Result<u64> {
        let all = self.flags.iter().chain(flags).map(String::as_str).chain(["--parsable"]);
        let said = call("sbatch", all, script)?;
        // A site's own lines may come first, and a cluster's name follows.
        let id = said.lines().last().and_then(|line| line.split(';').next()?.trim().parse().ok());
        id.with_context(|| format!("sbatch gave no job id, but said: {said}"))
    }

    /// This user's jobs, as they were at some time after `since`. Those that ended stay for some minutes.
    pub fn jobs(&self, since: Instant) -> Result<Arc<[Listed]>> {
        let mut queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        queue.take_if(|(asked, _)| *asked < since);
        let (_, listing) = queue.get_or_insert_with(|| {
            let flags = ["--me", "--all", "--states=all", "--noheader", "--format=%i|%T|%N|%r|%j"];
            let (asked, said) = (Instant::now(), call("squeue", flags, ""));
            (
                asked,
                said.map(|said| said.lines().filter_map(Listed::parse).collect())
                    .map_err(|error| format!("{error:#}")),
            )
        });
        self.has_answered.fetch_or(listing.is_ok(), Ordering::Relaxed);
        listing.clone().map_err(|error| anyhow!(error))
    }

    pub fn cancel(&self, id: u64) -> Result<()> {
        call("scancel", [&*id.to_string()], "").map(drop)
    }
}

fn call<'a>(
    program: &str,
    arguments: impl IntoIterator<Item = &'a str>,
    input: &str,
) -> Result<String> {
    let mut command = Command::new(program);
    // These would hide some of our jobs.
    let is_filter = |name: &str| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_filter)) {
        command.env_remove(name);
    }
    // In a group of its own, so that Ctrl-C cannot come between a job and our hearing of it.
    command.args(arguments).process_group(0);
    let spawned =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    let mut child = spawned.with_context(|| format!("`{program}` cannot be run here; use --executor slurm on a node that has Slurm's commands"))?;
    // If it does not read, its own complaint says more than the broken pipe.
    let _ = child.stdin.take().map(|mut pipe| pipe.write_all(input.as_bytes()));
    let output = child.wait_with_output()?;
    let complaint = String::from_utf8_lossy(&output.stderr).trim().replace('\n', "; ");
    ensure!(output.status.success(), "`{program}` failed: {complaint}");
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
