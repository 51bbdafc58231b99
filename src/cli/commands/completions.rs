//! `tunegraph completions` prints a tab-completion script for a shell.

use std::io::Write;

use clap::CommandFactory;

use super::Command;
use crate::cli::command_error::CommandError;

/// Print a tab-completion script for a shell
///
/// To load it in bash, run `source <(tunegraph completions bash)`.
#[derive(clap::Args)]
pub struct CompletionsArgs {
    /// The shell to write the script for
    shell: clap_complete::Shell,
}

pub fn cmd_completions(args: &CompletionsArgs) -> Result<(), CommandError> {
    // The script is built in memory, because `generate` panics if it writes to a closed pipe.
    let mut script = vec![];
    clap_complete::generate(args.shell, &mut Command::command(), "tunegraph", &mut script);
    std::io::stdout().write_all(&script)?;
    Ok(())
}
