use std::io::Write;

use super::failure::Failure;
use super::project::Project;
use crate::text::counted;

/// Report every mistake in a pipeline file, and download nothing
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
}

pub fn check(Arguments { project }: Arguments) -> Result<(), Failure> {
    let stages = counted(project.workflow()?.steps.len(), "stage");
    Ok(writeln!(std::io::stdout(), "{}: {stages}, no mistakes", project.file.display())?)
}
