use std::io::Write;

use anyhow::anyhow;

use crate::cli::display::printable;
use crate::cli::failure::Failure;
use crate::cli::project::Cache;
use crate::cli::runs::short;
use crate::store::usage::Usage;
use crate::text::counted;

/// Read every stored file, and report the results that are damaged
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cache: Cache,
}

pub fn verify(Arguments { cache }: Arguments) -> Result<(), Failure> {
    let (store, mut out) = (cache.existing(None)?, std::io::stdout());
    let _attending = store.attend(|| ());
    let verdict = store.verify();
    let results = counted(verdict.results, "result");
    if verdict.faults.is_empty() {
        return Ok(writeln!(out, "{results} in {}, none damaged", counted(verdict.blobs, "file"))?);
    }
    let usage = Usage::of(&store);
    for (key, fault) in &verdict.faults {
        let stage =
            usage.uses.get(key).map(|used| format!(" (`{}` in {})", used.stage, used.pipelines[0]));
        writeln!(
            out,
            "{}",
            printable(&format!(
                "{}{}: {fault}",
                short(&key.to_string()),
                stage.unwrap_or_default()
            ))
        )?;
    }
    Err(anyhow!(
        "{} of {results} damaged; the next run that needs one makes it again",
        verdict.faults.len()
    )
    .into())
}
