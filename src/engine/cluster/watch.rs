//! Waits for a Slurm job, by polling the store for its result and the queue for its state.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, bail, ensure};

use super::worker::reported_failure;
use crate::engine::Engine;
use crate::engine::interrupt::INTERRUPTED;
use crate::engine::key::KeyedStage;
use crate::engine::outcome::ClusterJob;
use crate::services::slurm::{SlurmClient, SlurmJob};
use crate::store::StageRecord;

const STORE_POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The longer a job takes, the less often the queue is polled. The interval stays within these bounds.
const MIN_QUEUE_POLL_INTERVAL: Duration = Duration::from_secs(1);
const MAX_QUEUE_POLL_INTERVAL: Duration = Duration::from_secs(15);
/// How long a shared file system may take to show what a job wrote. NFS caches a folder for a minute.
const FILE_SYSTEM_GRACE: Duration = Duration::from_secs(75);
/// How long Slurm's controller may fail to answer before the stage fails.
const MAX_CONTROLLER_SILENCE: Duration = Duration::from_secs(15 * 60);

/// The ways in which a job can end without failing its stage.
pub enum JobEnd {
    /// The job stored the stage's result.
    Stored(StageRecord),
    /// Slurm ended the job early, for example at its time limit. Another job can resume the work.
    CutShort { state: String },
}

/// Follows one job in Slurm's queue.
struct QueuePoller<'a> {
    slurm: &'a SlurmClient,
    started: Instant,
    /// When the controller last answered.
    last_answer: Instant,
    /// This is set once the queue has shown that the job is over.
    ended: Option<EndedJob>,
}

/// What the queue last said about a job that is over.
struct EndedJob {
    noticed: Instant,
    /// The job's entry, or `None` if the queue has already forgotten the job.
    listing: Option<SlurmJob>,
}

impl Engine<'_> {
    /// Waits until `job` ends, and notes in it the node that it ran on. A record that was made at
    /// `old_record_time` is from before the job, and is ignored.
    pub(super) fn watch_job(
        &self,
        slurm: &SlurmClient,
        keyed: &KeyedStage,
        job: &mut ClusterJob,
        old_record_time: Option<SystemTime>,
    ) -> Result<JobEnd> {
        let stage_name = &keyed.stage.name;
        let id = job.id;
        let interrupt = &self.options.interrupt;
        let mut queue = QueuePoller::new(slurm);
        let mut last_status = String::new();
        loop {
            if interrupt.is_requested() {
                if interrupt.cancels_jobs()
                    && let Err(error) = slurm.cancel(id)
                {
                    self.observer.warn(stage_name, &format!("job {id} may still run: {error:#}"));
                }
                bail!(INTERRUPTED);
            }
            if queue.ended.is_none()
                && let Some(status) = queue.poll(job)?
                && status != last_status
            {
                self.observer.info(stage_name, &status);
                last_status = status;
            }
            if self.store.record_time(keyed.key) != old_record_time
                && let Some(record) = self.store.complete_record(keyed.key)
            {
                return Ok(JobEnd::Stored(record));
            }
            if let Some(message) = reported_failure(self.store, keyed.key, id) {
                bail!("{message} (job {id}; its log is {})", job.log.display());
            }
            if let Some(ended) = &queue.ended
                && !ended.may_still_show_result()
            {
                return ended.conclude_without_result(job);
            }
            std::thread::sleep(STORE_POLL_INTERVAL);
        }
    }

    /// Lists the jobs that are in the queue now. If the controller has answered before and does
    /// not answer now, this waits for it to come back.
    pub(super) fn list_jobs_with_retries(&self, slurm: &SlurmClient) -> Result<Arc<[SlurmJob]>> {
        let start = Instant::now();
        loop {
            ensure!(!self.options.interrupt.is_requested(), INTERRUPTED);
            match slurm.jobs(Instant::now()) {
                Err(_) if slurm.has_answered() && start.elapsed() < MAX_CONTROLLER_SILENCE => {
                    std::thread::sleep(MIN_QUEUE_POLL_INTERVAL)
                }
                jobs => return jobs,
            }
        }
    }
}

impl<'a> QueuePoller<'a> {
    fn new(slurm: &'a SlurmClient) -> Self {
        let now = Instant::now();
        Self { slurm, started: now, last_answer: now, ended: None }
    }

    /// Looks `job` up in the queue. Returns a line about its status, if there is one worth showing.
    fn poll(&mut self, job: &mut ClusterJob) -> Result<Option<String>> {
        let id = job.id;
        // A recent listing is reused, unless it is from before this job was submitted.
        let max_age =
            (self.started.elapsed() / 20).clamp(MIN_QUEUE_POLL_INTERVAL, MAX_QUEUE_POLL_INTERVAL);
        let not_before =
            Instant::now().checked_sub(max_age).map_or(self.started, |time| time.max(self.started));
        let listings = match self.slurm.jobs(not_before) {
            Ok(listings) => listings,
            Err(error) => {
                ensure!(
                    self.last_answer.elapsed() < MAX_CONTROLLER_SILENCE,
                    "{error:#}; job {id} may still run, and the same command reattaches to it"
                );
                return Ok(Some(format!("still waiting, although {error:#}")));
            }
        };
        self.last_answer = Instant::now();
        let listing = listings.iter().find(|listing| listing.id == id);
        if let Some(listing) = listing
            && !listing.node.is_empty()
        {
            job.node = Some(listing.node.clone());
        }
        if listing.is_none_or(SlurmJob::has_ended) {
            self.ended = Some(EndedJob { noticed: self.last_answer, listing: listing.cloned() });
        }
        Ok(listing.and_then(status_line))
    }
}

impl EndedJob {
    fn state(&self) -> &str {
        self.listing.as_ref().map_or("unknown", |listing| &listing.state)
    }

    /// Returns whether the job may have stored a result that the file system does not show yet.
    fn may_still_show_result(&self) -> bool {
        matches!(self.state(), "COMPLETED" | "unknown")
            && self.noticed.elapsed() < FILE_SYSTEM_GRACE
    }

    /// Decides what it means that the job left neither a result nor an error message.
    fn conclude_without_result(&self, job: &ClusterJob) -> Result<JobEnd> {
        let state = self.state();
        if self.listing.as_ref().is_none_or(SlurmJob::was_interrupted) {
            return Ok(JobEnd::CutShort { state: state.to_owned() });
        }
        let id = job.id;
        let log = job.log.display();
        match state {
            "CANCELLED" => {
                bail!("job {id} was cancelled; the same command goes on from where it stopped")
            }
            "OUT_OF_MEMORY" => bail!(
                "job {id} ran out of memory; raise `memory` under `resources`. Its log is {log}"
            ),
            _ => bail!(
                "job {id} ended as {state} with no result; see {log}. If that is not there, \
                 the node lacks the cache or tunegraph itself at the paths that they have here"
            ),
        }
    }
}

/// Describes a job that is running, or that is waiting for an unusual reason.
fn status_line(job: &SlurmJob) -> Option<String> {
    match &*job.state {
        "RUNNING" => Some(format!("job {} runs on {}", job.id, job.node)),
        "PENDING" if !["None", "Priority", "Resources"].contains(&&*job.reason) => {
            Some(format!("job {} waits: {}", job.id, job.reason))
        }
        _ => None,
    }
}
