//! A program as a pipeline names it: checking it, hashing its files, and starting it.

use std::time::Duration;

use anyhow::Result;

use super::files::{ProgramFiles, matching_files};
use super::running::RunningProgram;
use crate::engine::{Job, ParamChecker, Source, SourceResolver};

const DEFAULT_TIMEOUT_SECONDS: f64 = 120.0;

/// The settings of a program. Each method takes `path`, the place of those settings under the
/// stage's `with`, such as `grader.1`. It is empty if they are the stage's own parameters.
#[derive(Clone)]
pub struct ProgramConfig {
    /// The program and its arguments.
    pub run: Vec<String>,
    /// Further files or globs that the program reads.
    pub files: Vec<String>,
    /// The seconds to wait for each reply.
    pub timeout: Option<f64>,
}

impl ProgramConfig {
    /// Reports a missing program or file. `PATH` is not searched, since a stored result needs no program.
    pub fn check(&self, checker: &mut ParamChecker, path: &str) {
        const EXAMPLE: &str =
            "write the program and each argument as an item, as in [python, reward.py]";
        let run = setting(path, "run");
        let folder = checker.pipeline_folder(&run).to_owned();
        let Some(program) = self.run.first().filter(|program| !program.is_empty()) else {
            return checker.fail(&run, "`run` names no program", EXAMPLE);
        };
        if self.run.iter().any(|word| word.contains('\0')) {
            checker.fail(&run, "an argument cannot hold a null character", "remove it");
        } else if program.contains(' ') && !program.contains('/') {
            checker.fail(&run, format!("no shell splits {program:?} into words"), EXAMPLE);
        } else if checker.needs_files && program.contains('/') && !folder.join(program).is_file() {
            let message = format!("there is no file {}", folder.join(program).display());
            checker.fail(
                &run,
                message,
                format!("a path starts at the pipeline's folder; {EXAMPLE}"),
            );
        }
        if !checker.needs_files {
            return;
        }
        for pattern in &self.files {
            if let Err(error) = matching_files(&folder, pattern) {
                let hint = "name files, or globs such as tests/**/*.py, from the pipeline's folder";
                checker.fail(&setting(path, "files"), error.to_string(), hint);
            }
        }
    }

    /// Returns the matches of `files`, and each argument that is a file.
    pub fn sources(&self, resolver: &SourceResolver, path: &str) -> Result<Vec<Source>> {
        let run = setting(path, "run");
        let files = ProgramFiles::new(self, resolver.pipeline_folder(&run), &run).find()?;
        files.into_iter().map(|(name, file)| resolver.file(name, &file)).collect()
    }

    /// Starts the program, if the user has allowed that. Call `RunningProgram::finish` at the end.
    pub fn start(&self, job: &Job, path: &str) -> Result<RunningProgram> {
        job.ensure_may_start(&self.run)?;
        let run = setting(path, "run");
        let folder = job.pipeline_folder(&run);
        let files = ProgramFiles::new(self, folder, &run).hashed_as(job.sources);
        files.ensure_none_is_new()?;
        let seconds = self.timeout.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let timeout = Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        RunningProgram::start(&self.run, folder, timeout, files)
    }
}

/// Returns the place of the setting `name` under the stage's `with`.
fn setting(path: &str, name: &str) -> String {
    if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") }
}
