//! The steps that `cache push` and `cache pull` have in common.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use crate::cli::args::PipelineArgs;
use crate::cli::command_error::CommandError;
use crate::cli::progress::ProgressPrinter;
use crate::cli::terminal::printable;
use crate::engine::StageOutcome;
use crate::store::remote::RemoteAddress;
use crate::text::quoted_few;

/// Transfers wait on the network, so several run at once. Each upload holds about 30 MB in memory.
const PARALLEL_TRANSFERS: usize = 4;

pub fn require_remote(pipeline: &PipelineArgs) -> Result<&RemoteAddress, CommandError> {
    pipeline.remote.as_ref().ok_or_else(|| {
        CommandError::Usage(
            "this command needs a remote cache; give --remote, or set TUNEGRAPH_REMOTE".to_owned(),
        )
    })
}

/// Calls `transfer` on several items at a time, and returns its results in the order of `items`.
pub fn transfer_in_parallel<I: Sync, T: Send>(
    items: &[I],
    transfer: impl Fn(&I) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let pool = rayon::ThreadPoolBuilder::new().num_threads(PARALLEL_TRANSFERS).build()?;
    pool.install(|| items.par_iter().with_max_len(1).map(&transfer).collect())
}

/// Returns the outcomes that have a result, and prints the names of the others with `advice`. It is
/// an error if no stage has a result.
pub fn keep_stages_with_results(
    outcomes: Vec<StageOutcome>,
    progress: &ProgressPrinter,
    advice: &str,
) -> Result<Vec<StageOutcome>> {
    let (found, missing): (Vec<_>, Vec<_>) =
        outcomes.into_iter().partition(|outcome| outcome.record.is_some());
    if let Some(StageOutcome { name, reason, .. }) = missing.first() {
        let names = quoted_few(missing.iter().map(|outcome| &outcome.name));
        let message = format!("no up-to-date result for {names} (`{name}`: {reason}); {advice}");
        ensure!(!found.is_empty(), message);
        progress.print_line(&printable(&message));
    }
    Ok(found)
}
