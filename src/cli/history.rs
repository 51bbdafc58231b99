//! Run records as commands use them: starting one, finding one, and describing one in words.

use std::path::Path;
use std::time::SystemTime;

use super::command_error::CommandError;
use super::git::head_commit;
use super::terminal::short_hash;
use crate::engine::{Workflow, hide_secrets};
use crate::model::Device;
use crate::pipeline::overrides::Override;
use crate::report::format;
use crate::store::Store;
use crate::store::runs::{RunHeader, RunRecord, RunStageEntry};

/// Returns the first line of the record of a run that starts now, with no forced stages and the
/// default device.
pub fn run_header(
    file: &Path,
    workflow: &Workflow,
    store: &Store,
    targets: &[String],
) -> RunHeader {
    RunHeader {
        pipeline: store.portable_path(file).to_string_lossy().into_owned(),
        started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        targets: targets.to_vec(),
        set: redacted_overrides(workflow),
        force: vec![],
        locked: workflow.binding_lock().is_some(),
        device: Device::Auto.to_string(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        commit: head_commit(file),
    }
}

/// Returns each `--set` with its secrets removed, so that it may be stored or shown to others.
pub fn redacted_overrides(workflow: &Workflow) -> Vec<String> {
    let redact = |set: &Override| {
        let mut value = set.value.clone();
        hide_secrets(&mut value);
        set.with_value(value).text
    };
    workflow.pipeline.overrides.iter().map(redact).collect()
}

pub fn find_run(store: &Store, number: usize) -> Result<RunRecord, CommandError> {
    if !store.run_numbers().contains(&number) {
        return Err(CommandError::Usage(format!(
            "there is no run {number}; `tunegraph runs` lists them"
        )));
    }
    Ok(store.read_run(number)?)
}

/// Returns the facts about a run as a whole, each as a label and a value.
pub fn overview(run: &RunRecord) -> [(&'static str, String); 6] {
    [
        ("command", command_line(run)),
        ("started (UTC)", start_time(run)),
        ("result", result_summary(run)),
        ("commit", run.start.commit.as_deref().map_or("none".to_owned(), short_hash)),
        ("tunegraph", run.start.version.clone()),
        ("device", run.start.device.clone()),
    ]
}

/// Returns the time at which the run started, to the minute.
pub fn start_time(run: &RunRecord) -> String {
    run.start.started.replace('T', " ").chars().take("2000-01-01 00:00".len()).collect()
}

/// Returns the arguments that chose what ran, as they would be typed after `tunegraph run`.
pub fn command_line(run: &RunRecord) -> String {
    let mut words = vec![run.start.pipeline.clone()];
    words.extend(run.start.targets.iter().cloned());
    words.extend(run.start.locked.then(|| "--locked".to_owned()));
    words.extend(run.start.set.iter().map(|set| format!("--set {set}")));
    words.extend(run.start.force.iter().map(|stage| format!("--force {stage}")));
    words.join(" ")
}

/// Returns a stage's status as users see it, where a pinned stage is `pinned` and not `cached`.
pub fn status_label(stage: &RunStageEntry) -> String {
    if stage.pinned { "pinned".to_owned() } else { stage.status.clone() }
}

/// Returns a summary such as `2 ran, 5 cached in 12s`.
pub fn result_summary(run: &RunRecord) -> String {
    let tally = format::tally(run.stages.iter().map(status_label));
    match run.seconds {
        Some(seconds) => format!("{tally} in {}", format::duration(seconds)),
        None => format!("{tally}, unfinished").trim_start_matches(", ").to_owned(),
    }
}
