use std::io::Write;

use indexmap::IndexSet;

use super::display;
use super::failure::Failure;
use super::project::{Project, Selection};
use crate::engine::{Engine, Options, Outcome};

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
        Engine::new(&workflow, &store, &(), Options { force, ..Options::default() }).plan(&targets);
    let mut out = anstream::stdout();
    if selection.json {
        return Ok(writeln!(out, "{}", display::json(&outcomes))?);
    }
    let width = display::name_width(&workflow);
    for outcome in &outcomes {
        let reason = if outcome.record.is_some() { "" } else { &outcome.reason };
        writeln!(
            out,
            "{}",
            display::stage_line(display::status(outcome.status), &outcome.name, width, reason)
        )?;
    }
    for line in reach(&outcomes) {
        writeln!(out, "{}", display::printable(&line))?;
    }
    Ok(writeln!(out, "{}", display::tally(&outcomes))?)
}

/// The files that a run would read, and the hosts that it would send rows to.
fn reach(outcomes: &[Outcome]) -> IndexSet<String> {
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
