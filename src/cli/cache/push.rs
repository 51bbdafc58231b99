use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use indexmap::IndexMap;
use indicatif::DecimalBytes;

use super::{remote, transfer, with_results};
use crate::cli::failure::Failure;
use crate::cli::locked;
use crate::cli::progress::Progress;
use crate::cli::project::{Project, targets};
use crate::engine::{Engine, Observer, ProgressUpdate, RunOptions, StageOutcome};
use crate::store::Hash;
use crate::store::remote::{Address, Remote};
use crate::text::counted;

/// Copy a pipeline's up-to-date results to a remote
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    /// The stages, with all that they need [default: all]
    stages: Vec<String>,
    /// Also the files that it extends, and its local and downloaded inputs. What is on the hub stays there
    #[arg(long)]
    sources: bool,
    /// Also the files that the remote has already. This mends those that are damaged there
    #[arg(long)]
    overwrite: bool,
}

/// A blob with the stage that it is for, and its path if it is a source.
type Cargo<'a> = IndexMap<Hash, (&'a str, Option<PathBuf>)>;

pub fn push(Arguments { project, stages, sources, overwrite }: Arguments) -> Result<(), Failure> {
    let address = remote(&project)?;
    if address.is_read_only() {
        return Err(Failure::Usage(format!(
            "{address} can only be read; push to the folder or the bucket that it serves"
        )));
    }
    let (workflow, store) = (project.workflow()?, project.store()?);
    let (progress, targets) = (Progress::new(&workflow), targets(&workflow, &stages)?);
    let _attending = store.attend(|| progress.say("waiting for `tunegraph cache gc` to end"));
    let engine = Engine::new(&workflow, &store, &progress, RunOptions::default());
    locked::refuse_drift(&engine, &targets)?;
    let outcomes = with_results(
        engine.plan(&targets),
        &progress,
        "run the pipeline, or give the --set or --locked that the run had",
    )?;

    let (mut cargo, texts) = (Cargo::new(), tempfile::tempdir()?);
    for outcome in &outcomes {
        cargo.extend(
            outcome
                .record
                .iter()
                .flat_map(|record| record.blobs())
                .map(|hash| (hash, (&*outcome.name, None))),
        );
    }
    if sources {
        for parent in workflow.pipeline.layers.parents() {
            let hash = Hash::of_bytes(parent.text.as_bytes());
            let path = texts.path().join(hash.to_string());
            fs_err::write(&path, &parent.text)?;
            cargo.insert(hash, ("extends", Some(path)));
        }
        for index in workflow.graph.order(targets) {
            let stage = &*workflow.stages[index].name;
            cargo.extend(
                engine
                    .own_sources(index)?
                    .into_iter()
                    .map(|(hash, path)| (hash, (stage, Some(path)))),
            );
        }
    }
    let (files, results) = send(address, (&engine, &progress), (cargo, &outcomes), overwrite)
        .with_context(|| format!("could not push to {address}"))?;
    let bytes = DecimalBytes(files.iter().sum());
    let there = Some(outcomes.len() - results)
        .filter(|&count| count > 0)
        .map(|count| format!("; {count} there already"));
    Ok(writeln!(
        std::io::stdout(),
        "pushed {} and {} ({bytes}) to {address}{}",
        counted(results, "result"),
        counted(files.len(), "file"),
        there.unwrap_or_default()
    )?)
}

/// Returns the size of each blob that was sent, and the number of records.
fn send(
    address: &Address,
    (engine, progress): (&Engine, &Progress),
    (cargo, outcomes): (Cargo, &[StageOutcome]),
    overwrite: bool,
) -> Result<(Vec<u64>, usize)> {
    if let Address::Folder(folder) = address {
        fs_err::create_dir_all(folder)?;
    }
    let remote = Remote::open(address)?;
    let sizes = transfer(&Vec::from_iter(cargo), |(hash, (stage, path))| {
        let there = remote.size(*hash)?.filter(|_| !overwrite);
        let path = match path.clone().or_else(|| engine.supply.here(*hash)) {
            Some(path) => path,
            None if there.is_some() => return Ok(None),
            None => engine
                .supply
                .fetch(stage, *hash)
                .map_err(anyhow::Error::msg)
                .with_context(|| format!("a file of `{stage}` is not here"))?,
        };
        let size = fs_err::metadata(&path)?.len();
        if there == Some(size) {
            return Ok(None);
        }
        remote.put_blob(*hash, &path, &|done, total| {
            progress.progress(stage, ProgressUpdate { done, total, unit: "bytes", detail: "" })
        })?;
        progress.end_work(stage);
        Ok(Some(size))
    })?;
    let records = Vec::from_iter(IndexMap::<Hash, _>::from_iter(
        outcomes.iter().filter_map(|outcome| outcome.key.zip(outcome.record.as_deref())),
    ));
    let new =
        transfer(&records, |(key, record)| Ok(remote.put_record(*key, record)?.then_some(*key)))?;
    let results = outcomes.iter().filter(|outcome| new.contains(&outcome.key)).count();
    Ok((sizes.into_iter().flatten().collect(), results))
}
