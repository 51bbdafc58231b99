//! Submits a stage to Slurm, and submits it again whenever its job is cut short.

use std::path::Path;
use std::time::SystemTime;

use anyhow::{Context, Result, ensure};

use super::job_spec::JobSpec;
use super::watch::JobEnd;
use crate::engine::Engine;
use crate::engine::interrupt::INTERRUPTED;
use crate::engine::key::KeyedStage;
use crate::engine::operator::InputRecords;
use crate::engine::outcome::{ClusterJob, StageOutcome, StageStatus};
use crate::engine::workflow::ResolvedStage;
use crate::pipeline::Resources;
use crate::services::slurm::{SlurmClient, SlurmJob};
use crate::store::Hash;
use crate::text::shorten;

/// A stage fails once this many jobs in a row have been cut short without saving any progress.
const MAX_JOBS_WITHOUT_PROGRESS: usize = 2;
/// A job's name starts with at most this many characters of its stage's name.
const MAX_JOB_NAME_CHARS: usize = 80;

impl Engine<'_> {
    /// Returns whether a stage is worth a job: it asks for resources, or does real work on a model.
    pub(in crate::engine) fn needs_cluster_job(&self, stage: &ResolvedStage) -> bool {
        stage.declaration.resources != Resources::default()
            || (self.workflow.is_heavy(stage) && !stage.operator.is_trivial())
    }

    /// Runs a stage as one Slurm job after another, until one stores its result. Each job is added
    /// to `attempt`, which is the outcome that is reported if this fails.
    pub(in crate::engine) fn run_on_cluster(
        &self,
        slurm: &SlurmClient,
        keyed: &KeyedStage,
        inputs: &InputRecords,
        attempt: &mut StageOutcome,
    ) -> Result<StageOutcome> {
        let stage = keyed.stage;
        let key = keyed.key;
        let script = batch_script(&self.prepare_job_spec(keyed, inputs, &attempt.reason)?)?;
        // A forced stage may have a record already, which must not be taken for the job's.
        let old_record_time = self.store.record_time(key).filter(|_| self.is_forced(keyed.index));
        let _exit_guard = self.options.interrupt.delay_exit_for_cluster_job();
        let mut jobs_without_progress = 0;
        self.observer.started(&stage.name, &attempt.reason);
        let record = loop {
            ensure!(!self.options.interrupt.is_requested(), INTERRUPTED);
            let progress_before = self.last_progress_time(key);
            let mut job = self.attach_or_submit(slurm, keyed, &script)?;
            let end = self.watch_job(slurm, keyed, &mut job, old_record_time);
            attempt.jobs.push(job.clone());
            let state = match end? {
                JobEnd::Stored(record) => break record,
                JobEnd::CutShort { state } => state,
            };
            if self.last_progress_time(key) > progress_before {
                jobs_without_progress = 0;
            } else {
                jobs_without_progress += 1;
            }
            let id = job.id;
            ensure!(
                jobs_without_progress < MAX_JOBS_WITHOUT_PROGRESS,
                "job {id} ended as {state}, and neither it nor the one before it saved any progress; \
                 raise `time` under `resources`. Its log is {}",
                job.log.display()
            );
            let message = format!("job {id} ended as {state}; another goes on from there");
            self.observer.info(&stage.name, &message);
        };
        Ok(StageOutcome {
            seconds: record.seconds,
            jobs: std::mem::take(&mut attempt.jobs),
            ..self.outcome_with_record(stage, key, StageStatus::Ran, &attempt.reason, record)
        })
    }

    /// Returns when a checkpoint or a result log was last written under `key`.
    fn last_progress_time(&self, key: Hash) -> Option<SystemTime> {
        self.store.partial_work(key).files().filter_map(|file| file.modified().ok()).max()
    }

    /// Returns the job that is already working on this key in this cache, or else submits one.
    ///
    /// A job is recognised by a tag at the end of its name. The queue has that name even if the run
    /// that submitted the job died before it could write anything down.
    fn attach_or_submit(
        &self,
        slurm: &SlurmClient,
        keyed: &KeyedStage,
        script: &str,
    ) -> Result<ClusterJob> {
        let stage = keyed.stage;
        let log_folder = self.store.create_logs_folder()?;
        let absolute_log_folder = fs_err::canonicalize(&log_folder)?;
        let identity = Hash::of_parts([
            absolute_log_folder.as_os_str().as_encoded_bytes(),
            keyed.key.to_string().as_bytes(),
        ]);
        let tag = format!(":{}", &identity.to_string()[..16]);
        // The claim keeps two runs from both finding no job, and both submitting one.
        let _claim = self.store.lock_key(identity, || ())?;
        let is_live_match = |job: &&SlurmJob| {
            job.name.ends_with(&tag) && !job.has_ended() && job.state != "COMPLETING"
        };
        let (id, action) = match self.list_jobs_with_retries(slurm)?.iter().find(is_live_match) {
            Some(job) => (job.id, "reattached to"),
            None => {
                let short_name = shorten(&stage.name, MAX_JOB_NAME_CHARS);
                let name = short_name.replace(|c: char| !c.is_ascii_graphic(), "_") + &tag;
                let flags =
                    sbatch_flags(&name, &absolute_log_folder, &stage.declaration.resources)?;
                (slurm.submit(&flags, script)?, "submitted")
            }
        };
        let log = log_folder.join(format!("{id}.log"));
        let message = format!("{action} job {id}; its log is {}", log.display());
        self.observer.info(&stage.name, &message);
        Ok(ClusterJob { id, node: None, log })
    }
}

/// Writes the script that starts `tunegraph job` with `spec` on its standard input.
///
/// The script uses `exec`, so that Slurm's signals reach the program. The spec is one line of JSON
/// in a quoted here-document, where the shell expands nothing.
fn batch_script(spec: &JobSpec) -> Result<String> {
    let spec = serde_json::to_string(spec)?;
    let program = std::env::current_exe()?;
    let program = program.to_str().context("the path of tunegraph is not UTF-8")?;
    // Linux adds this suffix if the binary has been replaced since the process started.
    let program = shlex::try_quote(program.trim_end_matches(" (deleted)"))?;
    Ok(format!("#!/bin/sh\nexec {program} job <<'ORDER'\n{spec}\nORDER\n"))
}

fn sbatch_flags(job_name: &str, log_folder: &Path, resources: &Resources) -> Result<Vec<String>> {
    let Resources { cpus, gpus, memory, time } = resources;
    let mut flags = vec![
        format!("--job-name={job_name}"),
        format!("--chdir={}", std::env::current_dir()?.display()),
        format!("--output={}/%j.log", log_folder.to_string_lossy().replace('%', "%%")),
        "--open-mode=append".to_owned(),
    ];
    flags.extend(cpus.map(|cpus| format!("--cpus-per-task={cpus}")));
    flags.extend(gpus.map(|gpus| match gpus {
        0 => "--gres=none".to_owned(),
        _ => format!("--gres=gpu:{gpus}"),
    }));
    flags.extend(memory.map(|memory| format!("--mem={}M", memory.0)));
    flags.extend(time.map(|time| format!("--time={}", time.0)));
    Ok(flags)
}
