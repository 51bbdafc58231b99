//! Describes how the results of a `run --locked` compare with those in the lock file.

use anyhow::Result;
use serde_json::json;

use super::terminal;
use crate::engine::lock::{ActiveLock, LockBytesStatus, LockFile, LockVerdict};
use crate::engine::{StageOutcome, StageStatus};
use crate::model::cpu_description;
use crate::report::format;
use crate::table::to_row;

/// A long list of changed metrics is cut to this many.
const MAX_METRIC_CHANGES: usize = 3;

/// Returns a table of the stages that ran or that differ from the lock, followed by a summary.
pub fn describe(locked: &ActiveLock, outcomes: &[StageOutcome]) -> Result<String> {
    let mut rows = vec![];
    let mut labels = vec![];
    let mut any_differs = false;
    for outcome in outcomes {
        let Some(verdict) = &outcome.locked else { continue };
        let label = agreement_label(outcome.status, verdict.bytes);
        labels.push(label.to_owned());
        any_differs |= verdict.bytes == LockBytesStatus::Differs;
        if outcome.status == StageStatus::Ran || verdict.bytes != LockBytesStatus::Same {
            let mut row = to_row(json!({"stage": outcome.name, "bytes": label}))?;
            let changes = metric_changes(verdict);
            if !changes.is_empty() {
                row.insert("metrics".to_owned(), changes.join("\n").into());
            }
            rows.push(row);
        }
    }

    let mut lines = vec![];
    if !rows.is_empty() {
        lines.push(format!("\n{}", terminal::table(&rows)));
    }
    lines.push(format!("against {}: {}", locked.path.display(), format::tally(labels)));
    if any_differs {
        lines.push(terminal::printable(&likely_cause(&locked.file)));
    }
    Ok(lines.join("\n"))
}

fn agreement_label(status: StageStatus, agreement: LockBytesStatus) -> &'static str {
    match agreement {
        LockBytesStatus::Same if status == StageStatus::Ran => "reproduced",
        LockBytesStatus::Same => "as locked",
        LockBytesStatus::Differs => "not reproduced",
        LockBytesStatus::Edited => "edited since",
        LockBytesStatus::Unlocked => "not in the lock",
    }
}

/// Returns a line for each metric that differs from the lock, except the bounds of intervals.
fn metric_changes(verdict: &LockVerdict) -> Vec<String> {
    let mut changes = vec![];
    for (name, values) in &verdict.moved {
        if name.ends_with("_low") || name.ends_with("_high") {
            continue;
        }
        changes.push(match *values {
            [Some(old), Some(new)] => format!(
                "{name} {} → {} ({})",
                format::number(old),
                format::number(new),
                format::change(old, new)
            ),
            [Some(_), None] => format!("{name} is gone"),
            [None, _] => format!("{name} is new"),
        });
    }
    // Cutting just one line would save no space.
    if changes.len() > MAX_METRIC_CHANGES + 1 {
        let omitted = changes.split_off(MAX_METRIC_CHANGES).len();
        changes.push(format!("and {omitted} more, which --json lists"));
    }
    changes
}

/// Suggests why the same settings gave different bytes.
fn likely_cause(lock: &LockFile) -> String {
    let version = env!("CARGO_PKG_VERSION");
    let cpu = cpu_description();
    if lock.cpu == cpu && lock.tunegraph == version {
        "a GPU rounds differently, and a service may answer differently".to_owned()
    } else {
        format!(
            "it was locked with tunegraph {} on {}, and this is {version} on {cpu}; releases and \
             kinds of CPU round differently",
            lock.tunegraph, lock.cpu
        )
    }
}
