use std::io::Write;

use super::display;
use super::failure::Failure;
use super::project::{Project, Selection};
use crate::engine::{Engine, Options};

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
    Ok(writeln!(out, "{}", display::tally(&outcomes))?)
}
