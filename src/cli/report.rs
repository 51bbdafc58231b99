use std::io::Write;
use std::path::PathBuf;
use std::time::SystemTime;

use super::failure::Failure;
use super::progress::Warnings;
use super::project::{Project, public_overrides};
use super::runs::short;
use crate::engine::Engine;
use crate::report::{self, Origin};

/// Write one HTML page of the results, which works offline
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// [default: the pipeline's name with .html, in the working directory]
    #[arg(long, value_name = "FILE")]
    to: Option<PathBuf>,
    /// Replace a file that is there already, even if it is not a report
    #[arg(long)]
    overwrite: bool,
}

pub fn report(Arguments { project, to, overwrite }: Arguments) -> Result<(), Failure> {
    let (workflow, store) = (project.workflow()?, project.store()?);
    let name = PathBuf::from(project.file.file_name().unwrap_or_default()).with_extension("html");
    let to = to.map_or(name.clone(), |to| if to.is_dir() { to.join(&name) } else { to });
    if to.is_file() && !overwrite && !report::is_report(&fs_err::read(&to)?) {
        let message = format!(
            "{} is there already, and is not a report; choose another --to, or add --overwrite",
            to.display()
        );
        return Err(Failure::Usage(message));
    }

    let engine = Engine::new(&workflow, &store, &Warnings, project.options());
    let outcomes = engine.plan(&Vec::from_iter(0..workflow.stages.len()));
    let origin = Origin {
        date: humantime::format_rfc3339(SystemTime::now())
            .to_string()
            .chars()
            .take_while(|&c| c != 'T')
            .collect(),
        commit: project.commit().as_deref().map(short),
        set: public_overrides(&workflow),
    };
    let page = report::page(&workflow, &engine, &outcomes, &origin)?;
    fs_err::create_dir_all(to.with_file_name(""))?;
    fs_err::write(&to, page)?;
    let missing = outcomes.iter().filter(|outcome| outcome.record.is_none()).count();
    if missing > 0 {
        writeln!(
            std::io::stderr(),
            "{missing} of {} stages have no up-to-date result, and the page says so; \
             run the pipeline, or give the --set that the run had",
            outcomes.len()
        )?;
    }
    Ok(writeln!(std::io::stdout(), "{}", to.display())?)
}
