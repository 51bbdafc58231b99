use std::io::Write;

use indexmap::IndexSet;

use super::display;
use super::failure::Failure;
use super::progress::Warnings;
use super::project::{Project, Selection};
use crate::engine::{Engine, RunOptions, StageOutcome};
use crate::report::format;

/// Say what would run and why, and run nothing
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    #[command(flatten)]
    selection: Selection,
}

pub fn plan(Arguments { project, selection }: Arguments) -> Result<(), Failure> {
    let (workflow, store) = (project.workflow()?, project.store()?);
    let (targets, force) = selection.resolve(&workflow)?;
    let outcomes =
        Engine::new(&workflow, &store, &Warnings, RunOptions { force, ..project.options() })
            .plan(&targets);
    let mut out = anstream::stdout();
    if selection.json {
        return Ok(writeln!(out, "{:#}", serde_json::json!({"stages": outcomes}))?);
    }
    let width = display::name_width(&workflow);
    for outcome in &outcomes {
        let took = outcome
            .last_seconds
            .map(|seconds| format!(" ({} last time)", format::duration(seconds)));
        let detail = match outcome.record {
            // That it is pinned, or that the lock stands in for its files.
            Some(ref record) if outcome.notes.len() > record.notes.len() => {
                outcome.notes.last().cloned().unwrap_or_default()
            }
            Some(_) if outcome.remote => "on the remote".to_owned(),
            Some(_) => String::new(),
            None => format!("{}{}", outcome.reason, took.unwrap_or_default()),
        };
        writeln!(
            out,
            "{}",
            display::stage_line(display::status(outcome), &outcome.name, width, &detail)
        )?;
    }
    for line in reach(&outcomes) {
        writeln!(out, "{}", display::printable(&line))?;
    }
    Ok(writeln!(out, "{}{}", format::statuses(&outcomes), forecast(&outcomes))?)
}

fn forecast(outcomes: &[StageOutcome]) -> String {
    let open = outcomes.iter().filter(|outcome| outcome.record.is_none());
    let times = Vec::from_iter(open.clone().filter_map(|outcome| outcome.last_seconds));
    let total = format::duration(times.iter().sum());
    match times.len() {
        0 => String::new(),
        known if known == open.count() => format!("; these took {total} last time"),
        known => format!("; {known} of these took {total} last time"),
    }
}

/// The files that a run would read, and the hosts that it would send rows to.
fn reach(outcomes: &[StageOutcome]) -> IndexSet<String> {
    let (mut reads, mut sends) = (IndexSet::new(), IndexSet::new());
    for outcome in outcomes.iter().filter(|outcome| outcome.record.is_none()) {
        let Some(touches) = &outcome.touches else { continue };
        // A model's files are named once, by the place that they share.
        let is_model = outcome.op == "model.load" && touches.files.len() > 1;
        reads.extend(touches.files.iter().map(|file| {
            let place =
                file.rsplit_once('/').filter(|_| is_model).map_or(&**file, |(place, _)| place);
            format!("reads {place}")
        }));
        sends.extend(touches.hosts.iter().map(|to| {
            let key = to.key_env.as_ref().map(|name| format!(", with the key in {name}"));
            let flag =
                to.needs_permission.then(|| format!(", only if run with --allow-host {}", to.host));
            format!(
                "sends rows to {}{}{}",
                to.host,
                key.unwrap_or_default(),
                flag.unwrap_or_default()
            )
        }));
    }
    &reads | &sends
}
