//! `tunegraph cache verify` checks every stored file against its hash.

use std::io::Write;

use anyhow::anyhow;

use crate::cli::args::CacheArgs;
use crate::cli::command_error::CommandError;
use crate::cli::terminal::{printable, short_hash};
use crate::store::usage::CacheUsage;
use crate::text::counted;

/// Check every cached file against its hash, and list the results that are damaged
///
/// The exit status is 1 if any result is damaged. The next run that needs such a result computes it
/// again.
#[derive(clap::Args)]
pub struct VerifyArgs {
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn cmd_verify(args: &VerifyArgs) -> Result<(), CommandError> {
    let store = args.cache.existing_store(None)?;
    let _gc_guard = store.lock_shared(|| ());
    let report = store.verify();
    let results = counted(report.result_count, "result");
    let mut out = std::io::stdout();
    if report.faults.is_empty() {
        writeln!(out, "{results} in {}, none damaged", counted(report.blob_count, "file"))?;
        return Ok(());
    }
    let usage = CacheUsage::of(&store);
    for (key, fault) in &report.faults {
        let last_use = match usage.by_key.get(key) {
            Some(used) => format!(" (`{}` in {})", used.last_stage, used.pipelines[0]),
            None => String::new(),
        };
        let line = format!("{}{last_use}: {fault}", short_hash(&key.to_string()));
        // A closed pipe counts as success, so it must not hide the damage.
        let _ = writeln!(out, "{}", printable(&line));
    }
    Err(CommandError::Failed(anyhow!(
        "{} of {results} damaged; the next run that needs one makes it again",
        report.faults.len()
    )))
}
