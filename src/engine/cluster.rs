//! A stage as a Slurm job. The record that the job writes decides success, and the queue says only
//! whether there is still hope of one.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, bail, ensure};

use super::execute::{Inputs, Keyed};
use super::interrupt::INTERRUPTED;
use super::order::failure;
use super::outcome::ClusterJob;
use super::{Engine, ResolvedStage, StageOutcome, StageStatus};
use crate::pipeline::Resources;
use crate::services::slurm::{Listed, Slurm};
use crate::store::{Hash, Record};
use crate::text::shorten;

const BETWEEN_LOOKS: Duration = Duration::from_millis(250);
/// The queue is asked less often the longer a job takes.
const BETWEEN_ASKS: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(15)];
/// How long a shared file system may take to show what a job wrote. NFS caches a folder for a minute.
const GRACE: Duration = Duration::from_secs(75);
const MOST_SILENCE: Duration = Duration::from_secs(15 * 60);
/// Jobs in a row that may be cut short having saved nothing new.
const MOST_FRUITLESS: usize = 2;

enum End {
    Stored(Record),
    /// With its last state.
    CutShort(String),
}

impl Engine<'_> {
    pub(super) fn is_for_a_job(&self, step: &ResolvedStage) -> bool {
        step.stage.resources != Resources::default()
            || (self.is_heavy(step) && !step.operator.is_trivial())
    }

    pub(super) fn delegate(
        &self,
        slurm: &Slurm,
        keyed: &Keyed,
        inputs: &Inputs,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let (step, key) = (keyed.step, keyed.key);
        let script =
            script(&serde_json::to_string(&self.order(keyed, inputs, &attempt.reason)?)?)?;
        // A forced stage has a record already.
        let before = self.store.made_at(key).filter(|_| self.options.force.contains(&keyed.index));
        let saved =
            || self.store.partial(key).files().filter_map(|file| file.modified().ok()).max();
        let (_delay, mut fruitless) = (self.options.interrupt.delay_for_job(), 0);
        self.observer.started(step, &attempt.reason);
        loop {
            ensure!(!self.options.interrupt.is_requested(), INTERRUPTED);
            let (mark, mut job) = (saved(), self.attach_or_submit(slurm, keyed, &script)?);
            let end = self.follow(slurm, keyed, &mut job, before);
            let (id, log) = (job.id, job.log.display().to_string());
            attempt.jobs.push(job);
            match end? {
                End::Stored(record) => {
                    let (seconds, jobs) = (record.seconds, std::mem::take(&mut attempt.jobs));
                    return Ok(StageOutcome {
                        seconds,
                        jobs,
                        ..self.outcome(step, key, StageStatus::Ran, &attempt.reason, record)
                    });
                }
                End::CutShort(state) => {
                    fruitless = if saved() > mark { 0 } else { fruitless + 1 };
                    ensure!(
                        fruitless < MOST_FRUITLESS,
                        "job {id} ended as {state}, and neither it nor the one before it saved any progress; \
                         raise `time` under `resources`. Its log is {log}"
                    );
                    self.observer.info(
                        &step.name,
                        &format!("job {id} ended as {state}; another goes on from there"),
                    );
                }
            }
        }
    }

    /// A job is known by its name, which the queue has even if the run that submitted it died at once.
    fn attach_or_submit(&self, slurm: &Slurm, keyed: &Keyed, script: &str) -> Result<ClusterJob> {
        let logs = self.store.logs()?;
        let (stage, full) = (&keyed.step.name, fs_err::canonicalize(&logs)?);
        let identity =
            Hash::of_parts([full.as_os_str().as_encoded_bytes(), keyed.key.to_string().as_bytes()]);
        let tag = format!(":{}", &identity.to_string()[..16]);
        let _alone = self.store.claim(identity, || ())?;
        let lives = |job: &&Listed| {
            job.name.ends_with(&tag) && !job.has_ended() && job.state != "COMPLETING"
        };
        let (id, how) = match self.fresh_jobs(slurm)?.iter().find(lives) {
            Some(job) => (job.id, "reattached to"),
            None => {
                let name = shorten(stage, 80).replace(|c: char| !c.is_ascii_graphic(), "_") + &tag;
                (
                    slurm.submit(&flags(&name, &full, &keyed.step.stage.resources)?, script)?,
                    "submitted",
                )
            }
        };
        let log = logs.join(format!("{id}.log"));
        self.observer.info(stage, &format!("{how} job {id}; its log is {}", log.display()));
        Ok(ClusterJob { id, node: None, log })
    }

    /// A controller that has answered before is waited for.
    fn fresh_jobs(&self, slurm: &Slurm) -> Result<Arc<[Listed]>> {
        let start = Instant::now();
        loop {
            ensure!(!self.options.interrupt.is_requested(), INTERRUPTED);
            match slurm.jobs(Instant::now()) {
                Err(_) if slurm.has_answered() && start.elapsed() < MOST_SILENCE => {
                    std::thread::sleep(BETWEEN_ASKS[0])
                }
                jobs => return jobs,
            }
        }
    }

    fn follow(
        &self,
        slurm: &Slurm,
        keyed: &Keyed,
        job: &mut ClusterJob,
        before: Option<SystemTime>,
    ) -> Result<End> {
        let (start, key, id, interrupt) =
            (Instant::now(), keyed.key, job.id, &self.options.interrupt);
        let (mut heard, mut said) = (start, String::new());
        let mut ended: Option<(Instant, Option<Listed>)> = None;
        loop {
            if interrupt.is_requested() {
                if interrupt.cancels_jobs()
                    && let Err(error) = slurm.cancel(id)
                {
                    self.observer
                        .warn(&keyed.step.name, &format!("job {id} may still run: {error:#}"));
                }
                bail!(INTERRUPTED);
            }
            if ended.is_none() {
                let age = (start.elapsed() / 20).clamp(BETWEEN_ASKS[0], BETWEEN_ASKS[1]);
                let news = match slurm
                    .jobs(Instant::now().checked_sub(age).map_or(start, |since| since.max(start)))
                {
                    Ok(jobs) => {
                        heard = Instant::now();
                        let listed = jobs.iter().find(|listed| listed.id == id);
                        job.node = listed
                            .map(|listed| listed.node.clone())
                            .filter(|node| !node.is_empty())
                            .or(job.node.take());
                        ended =
                            listed.is_none_or(Listed::has_ended).then(|| (heard, listed.cloned()));
                        listed.and_then(news)
                    }
                    Err(error) => {
                        ensure!(
                            heard.elapsed() < MOST_SILENCE,
                            "{error:#}; job {id} may still run, and the same command reattaches to it"
                        );
                        Some(format!("still waiting, although {error:#}"))
                    }
                };
                if let Some(news) = news.filter(|news| *news != said) {
                    self.observer.info(&keyed.step.name, &news);
                    said = news;
                }
            }
            if self.store.made_at(key) != before
                && let Some(record) = self.store.result(key)
            {
                return Ok(End::Stored(record));
            }
            let log = job.log.display();
            if let Some(message) = failure(self.store, key, id) {
                bail!("{message} (job {id}; its log is {log})");
            }
            let state = ended
                .as_ref()
                .map(|(_, listed)| listed.as_ref().map_or("unknown", |listed| &*listed.state));
            match (&ended, state) {
                (Some((at, _)), Some("COMPLETED" | "unknown")) if at.elapsed() < GRACE => {}
                (Some((_, listed)), Some(state))
                    if listed.as_ref().is_none_or(Listed::is_cut_short) =>
                {
                    return Ok(End::CutShort(state.to_owned()));
                }
                (_, Some("CANCELLED")) => {
                    bail!("job {id} was cancelled; the same command goes on from where it stopped")
                }
                (_, Some("OUT_OF_MEMORY")) => bail!(
                    "job {id} ran out of memory; raise `memory` under `resources`. Its log is {log}"
                ),
                (_, Some(state)) => bail!(
                    "job {id} ended as {state} with no result; see {log}. If that is not there, \
                     the node lacks the cache or tunegraph itself at the paths that they have here"
                ),
                (_, None) => {}
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }
}

fn news(job: &Listed) -> Option<String> {
    match &*job.state {
        "RUNNING" => Some(format!("job {} runs on {}", job.id, job.node)),
        "PENDING" if !["None", "Priority", "Resources"].contains(&&*job.reason) => {
            Some(format!("job {} waits: {}", job.id, job.reason))
        }
        _ => None,
    }
}

/// `exec`, so that Slurm's signal reaches the program. The order is one line of JSON, in which the shell expands nothing.
fn script(order: &str) -> Result<String> {
    let program = std::env::current_exe()?;
    // Linux marks a program that has been rebuilt since it was started.
    let program = program
        .to_str()
        .context("the path of tunegraph is not UTF-8")?
        .trim_end_matches(" (deleted)");
    Ok(format!("#!/bin/sh\nexec {} job <<'ORDER'\n{order}\nORDER\n", shlex::try_quote(program)?))
}

fn flags(
    name: &str,
    logs: &Path,
    Resources { cpus, gpus, memory, time }: &Resources,
) -> Result<Vec<String>> {
    let flags = [
        Some(format!("--job-name={name}")),
        Some(format!("--chdir={}", std::env::current_dir()?.display())),
        Some(format!("--output={}/%j.log", logs.to_string_lossy().replace('%', "%%"))),
        Some("--open-mode=append".to_owned()),
        cpus.map(|cpus| format!("--cpus-per-task={cpus}")),
        gpus.map(
            |gpus| if gpus == 0 { "--gres=none".to_owned() } else { format!("--gres=gpu:{gpus}") },
        ),
        memory.map(|memory| format!("--mem={}M", memory.0)),
        time.map(|time| format!("--time={}", time.0)),
    ];
    Ok(flags.into_iter().flatten().collect())
}
