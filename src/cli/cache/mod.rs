//! The commands that look after the cache.

mod gc;
mod pull;
mod push;
mod verify;

use anyhow::Result;
use rayon::prelude::*;

use super::failure::Failure;
use super::progress::Progress;
use super::project::Project;
use crate::engine::StageOutcome;
use crate::store::remote::Address;
use crate::text::quoted_few;

/// Transfers at once. They wait on the network, and each upload holds some 30 MB.
const TRANSFERS: usize = 4;

/// Free space in the cache, check it, or exchange results with a remote
#[derive(clap::Subcommand)]
pub enum Command {
    Gc(gc::Arguments),
    Verify(verify::Arguments),
    Push(push::Arguments),
    Pull(pull::Arguments),
}

pub fn cache(command: Command) -> Result<(), Failure> {
    match command {
        Command::Gc(arguments) => gc::gc(arguments),
        Command::Verify(arguments) => verify::verify(arguments),
        Command::Push(arguments) => push::push(arguments),
        Command::Pull(arguments) => pull::pull(arguments),
    }
}

fn remote(project: &Project) -> Result<&Address, Failure> {
    project
        .remote
        .as_ref()
        .ok_or_else(|| Failure::Usage("give --remote, or set TUNEGRAPH_REMOTE".to_owned()))
}

fn transfer<I: Sync, T: Send>(
    items: &[I],
    work: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(TRANSFERS)
        .build()?
        .install(|| items.par_iter().with_max_len(1).map(&work).collect())
}

/// Names the stages that have no result. It is an error if that is all of them.
fn with_results(
    outcomes: Vec<StageOutcome>,
    progress: &Progress,
    advice: &str,
) -> Result<Vec<StageOutcome>> {
    let (found, missing): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|outcome| outcome.record.is_some());
    if let Some(StageOutcome { name, reason, .. }) = missing.first() {
        let names = quoted_few(missing.iter().map(|outcome| &outcome.name));
        let message = format!("no up-to-date result for {names} (`{name}`: {reason}); {advice}");
        anyhow::ensure!(!found.is_empty(), message);
        progress.say(&super::display::printable(&message));
    }
    Ok(found)
}
