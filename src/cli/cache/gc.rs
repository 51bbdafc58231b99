use std::collections::{BTreeSet, HashSet};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use indicatif::DecimalBytes;
use serde_json::json;

use crate::cli::display;
use crate::cli::failure::Failure;
use crate::cli::locked;
use crate::cli::project::{Cache, Project, project_folder};
use crate::cli::runs::short;
use crate::engine::{Engine, RemoteCache, RunOptions};
use crate::store::partial::Partial;
use crate::store::usage::{Usage, Used};
use crate::store::{Hash, Store};
use crate::table::to_row;
use crate::text::counted;

const ABANDONED: Duration = Duration::from_secs(7 * 24 * 3600);

/// Remove old results of this project. Current results, run records and services' replies stay
#[derive(clap::Args)]
pub struct Arguments {
    /// Only results that no run has used for this long, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Stop once the results take no more than this, such as 20GB. The least recently used go first
    #[arg(long, value_name = "SIZE", value_parser = |size: &str| parse_size::parse_size(size))]
    max_size: Option<u64>,
    /// Only results that no other pipeline than these has used
    #[arg(long = "pipeline", value_name = "FILE")]
    pipelines: Vec<PathBuf>,
    /// Also current results: those of each stage's last run, and those that a run would use now
    #[arg(long)]
    current: bool,
    /// Also results that other projects have used, in a cache that they share
    #[arg(long, conflicts_with = "pipelines")]
    other_projects: bool,
    /// List what would be removed, and remove nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cache: Cache,
}

pub fn gc(arguments: Arguments) -> Result<(), Failure> {
    let store = arguments.cache.existing(arguments.pipelines.first().map(PathBuf::as_path))?;
    let waiting =
        || drop(writeln!(std::io::stderr(), "waiting for the runs that use this cache to end"));
    let _alone = (!arguments.dry_run).then(|| store.occupy(waiting)).transpose()?;
    let (usage, mut inventory) = (Usage::of(&store), store.inventory());
    let mut keys = Vec::from_iter(inventory.results.keys().map(|&key| {
        let used = usage.uses.get(&key);
        (
            used.map(|used| used.at).max(store.made_at(key)).unwrap_or(UNIX_EPOCH),
            used.map(|used| used.run),
            key,
        )
    }));
    keys.sort_by_key(|&(at, run, key)| (run, at, key.to_string()));

    let (theirs, current) =
        (arguments.out_of_scope(&store, &usage)?, arguments.kept_as_current(&store, &usage));
    fetched(&store, &usage, (&current, &theirs), arguments.current)
        .into_iter()
        .for_each(|hash| inventory.spare(hash));
    let (mut struck, mut rows, mut spared) = (vec![], vec![], [0, 0]);
    for (at, _, key) in keys {
        let (used, age) = (usage.uses.get(&key), at.elapsed().unwrap_or_default());
        if arguments.older_than.is_some_and(|least| age < least)
            || arguments.max_size.is_some_and(|most| inventory.bytes <= most)
        {
            continue;
        } else if used.map_or(!arguments.other_projects, |used| {
            used.pipelines.iter().any(|one| theirs.contains(one))
        }) {
            spared[0] += 1;
        } else if current.contains(&key) {
            spared[1] += 1;
        } else if let Some((record, bytes)) = inventory.strike(key) {
            struck.push(key);
            rows.push(to_row(json!({
                "pipeline": used.map(|used| &used.pipelines[0]),
                "stage": used.map_or(&record.op, |used| &used.stage),
                "key": short(&key.to_string()),
                "last run": used.map(|used| used.run),
                "frees": DecimalBytes(bytes).to_string(),
            }))?);
        }
    }

    // No record says whose unfinished work is, so it goes only when that does not matter or it is long abandoned.
    let least_age = arguments.older_than.unwrap_or(if arguments.other_projects {
        Duration::ZERO
    } else {
        ABANDONED
    });
    let is_old = |file: std::fs::Metadata| {
        file.modified().is_ok_and(|at| at.elapsed().unwrap_or_default() >= least_age)
    };
    let abandoned = Vec::from_iter(store.partials().filter(|partial| {
        arguments.pipelines.is_empty()
            && !current.contains(&partial.key())
            && partial.files().all(is_old)
    }));
    let unfinished: u64 = abandoned.iter().flat_map(Partial::files).map(|file| file.len()).sum();
    let (removed, freed) =
        (counted(struck.len(), "result"), DecimalBytes(inventory.spare_bytes() + unfinished));
    let left = format!(
        "{} in {}",
        DecimalBytes(inventory.bytes),
        counted(inventory.results.len(), "result")
    );
    let mut lines = vec![];
    if arguments.dry_run {
        lines.extend((!rows.is_empty()).then(|| display::table(&rows) + "\n"));
        lines.push(format!("would remove {removed} and free {freed}, leaving {left}"));
    } else {
        inventory.collect(struck)?;
        abandoned.iter().for_each(Partial::remove);
        lines.push(format!("removed {removed} and freed {freed}, leaving {left}"));
    }
    let others = match arguments.pipelines.is_empty() {
        true => "that other projects have used; --other-projects includes them",
        false => "that other pipelines have used",
    };
    for (count, why) in spared.into_iter().zip([others, "still current; --current includes them"]) {
        lines.extend((count > 0).then(|| format!("kept {} {why}", counted(count, "result"))));
    }
    Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?)
}

/// The blobs from a remote that no stored result names: parts of promised results, and what a lock stands in for.
fn fetched(
    store: &Store,
    usage: &Usage,
    (current, theirs): (&HashSet<Hash>, &BTreeSet<&String>),
    takes_current: bool,
) -> Vec<Hash> {
    let (supply, here) =
        (RemoteCache::new(store, &(), None, true), store.here().unwrap_or_default());
    let is_kept = |key: &Hash, used: &Used| {
        current.contains(key) || used.pipelines.iter().any(|one| theirs.contains(one))
    };
    let promised = usage
        .uses
        .iter()
        .filter(|(key, used)| is_kept(key, used))
        .filter_map(|(key, _)| supply.remembered(*key));
    let adopted =
        pipelines(usage).into_iter().filter(|file| !takes_current || theirs.contains(file));
    let lacked = adopted
        .filter_map(|file| locked::adoption(store, &here.join(file)))
        .flat_map(|adoption| adoption.lacked);
    promised.flat_map(|(_, record)| Vec::from_iter(record.blobs())).chain(lacked).collect()
}

fn pipelines(usage: &Usage) -> BTreeSet<&String> {
    usage.uses.values().flat_map(|used| &used.pipelines).collect()
}

impl Arguments {
    /// The pipelines whose results must stay.
    fn out_of_scope<'a>(
        &self,
        store: &Store,
        usage: &'a Usage,
    ) -> Result<BTreeSet<&'a String>, Failure> {
        let (mut all, here, project) =
            (pipelines(usage), store.here().unwrap_or_default(), project_folder(None)?);
        for file in &self.pipelines {
            // By its folder, since the file itself may be gone.
            let folder = store.path_from_here(&file.with_file_name("."));
            if !all.remove(
                &folder.join(file.file_name().unwrap_or_default()).to_string_lossy().into_owned(),
            ) {
                let message =
                    format!("{} has no results in {}", file.display(), store.root().display());
                return Err(Failure::Usage(
                    message + "; `tunegraph runs` lists the pipelines that have",
                ));
            }
        }
        // A repository inside this one's folder is a project of its own.
        let is_ours = |file: &Path| {
            let mut folders = file.ancestors().skip(1);
            folders.find(|folder| *folder == project || folder.join(".git").exists())
                == Some(&project)
        };
        all.retain(|pipeline| {
            !self.other_projects && (!self.pipelines.is_empty() || !is_ours(&here.join(pipeline)))
        });
        Ok(all)
    }

    fn kept_as_current(&self, store: &Store, usage: &Usage) -> HashSet<Hash> {
        if self.current {
            return HashSet::new();
        }
        let here = store.here().unwrap_or_default();
        let workflows = pipelines(usage)
            .into_iter()
            .filter_map(|file| Project::new(here.join(file), store).workflow_within(true).ok());
        let planned = workflows.flat_map(|workflow| {
            let all = Vec::from_iter(0..workflow.stages.len());
            Engine::new(&workflow, store, &(), RunOptions::default()).plan(&all)
        });
        planned.filter_map(|outcome| outcome.key).chain(usage.newest.iter().copied()).collect()
    }
}
