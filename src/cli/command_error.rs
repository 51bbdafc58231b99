//! Every way in which a command can fail, with its message and its exit status.

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use console::style;

use super::diagnostics;
use super::terminal::printable;
use crate::pipeline::diagnostic::Diagnostic;
use crate::pipeline::layers::FileLayers;

const EXIT_FAILED: u8 = 1;
const EXIT_USAGE: u8 = 2;
/// Shells give this status to a process that SIGINT ended.
pub const EXIT_INTERRUPTED: u8 = 130;

/// The reason why a command did not finish, which decides the exit status.
pub enum CommandError {
    /// A signal to stop arrived. The signal handler has already told the user.
    Interrupted,
    /// clap rejected the arguments, or was asked for `--help` or `--version`.
    Clap(clap::Error),
    /// The arguments parsed, but ask for something that cannot be done.
    Usage(String),
    /// The pipeline has errors. `layers` holds the text of the files that they point into.
    InvalidPipeline { layers: Arc<FileLayers>, diagnostics: Vec<Diagnostic> },
    /// The work itself failed. The `?` operator turns any other error into this.
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for CommandError {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

impl CommandError {
    /// Prints the error, and returns the status that the process should exit with.
    pub fn report(self) -> ExitCode {
        let (status, message) = match self {
            Self::Clap(error) => {
                let _ = error.print();
                return ExitCode::from(error.exit_code() as u8);
            }
            Self::Interrupted => return ExitCode::from(EXIT_INTERRUPTED),
            Self::Usage(message) => (EXIT_USAGE, error_line(&message)),
            Self::InvalidPipeline { layers, diagnostics } => {
                (EXIT_USAGE, diagnostics::render(&layers, &diagnostics))
            }
            // A closed pipe means that the reader, such as `head`, has all that it wanted.
            Self::Failed(error) if error.chain().any(is_broken_pipe) => return ExitCode::SUCCESS,
            Self::Failed(error) => (EXIT_FAILED, error_line(&format!("{error:#}"))),
        };
        let _ = writeln!(anstream::stderr(), "{message}");
        ExitCode::from(status)
    }
}

fn error_line(message: &str) -> String {
    format!("{}: {}", style("error").for_stderr().red().bold(), printable(message))
}

fn is_broken_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    // A `csv::Error` does not give its I/O error as its source, so the chain would miss it.
    let io_error = match error.downcast_ref::<csv::Error>().map(csv::Error::kind) {
        Some(csv::ErrorKind::Io(inner)) => Some(inner),
        _ => error.downcast_ref::<io::Error>(),
    };
    io_error.is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}
