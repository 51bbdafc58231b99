//! `tunegraph cache gc` chooses which results to remove from the cache, and removes them.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::Result;
use indicatif::DecimalBytes;
use serde_json::json;

use super::gc_roots::{GcRoots, recorded_pipelines};
use crate::cli::args::CacheArgs;
use crate::cli::command_error::CommandError;
use crate::cli::lock_file;
use crate::cli::terminal::{self, short_hash};
use crate::engine::RemoteCache;
use crate::store::partial::SavedProgress;
use crate::store::usage::{CacheUsage, ResultUsage};
use crate::store::{Hash, StageRecord, Store};
use crate::table::{Row, to_row};
use crate::text::counted;

/// Unfinished work counts as abandoned once it has not been touched for this long.
const ABANDONED_AFTER: Duration = Duration::from_secs(7 * 24 * 3600);

/// Remove this project's old results from the cache
///
/// Current results are kept: those of each stage's last run, those that a run would use now, those
/// that a lock file or a pin names, and all those of a pipeline that has an error.
/// Run records and cached replies from services are never removed. The project is the git repository
/// that holds the working directory, or else that directory.
#[derive(clap::Args)]
pub struct GcArgs {
    /// Remove only results that no run has used for this long, such as 30d or 12h
    #[arg(long, value_name = "AGE", value_parser = humantime::parse_duration)]
    older_than: Option<Duration>,
    /// Stop once the remaining results fit in this size, such as 20GB. The least recently used are
    /// removed first
    #[arg(long, value_name = "SIZE", value_parser = |size: &str| parse_size::parse_size(size))]
    max_size: Option<u64>,
    /// Remove only results that this pipeline has used and no other has. May be repeated
    #[arg(long = "pipeline", value_name = "FILE")]
    pub(super) pipelines: Vec<PathBuf>,
    /// Also remove current results
    #[arg(long)]
    pub(super) current: bool,
    /// In a shared cache, also remove results that other projects have used
    #[arg(long, conflicts_with = "pipelines")]
    pub(super) other_projects: bool,
    /// List what would be removed, without removing anything
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    cache: CacheArgs,
}

pub fn cmd_gc(args: &GcArgs) -> Result<(), CommandError> {
    let store = args.cache.existing_store(args.pipelines.first().map(PathBuf::as_path))?;
    let on_wait = || {
        let _ = writeln!(std::io::stderr(), "waiting for the runs that use this cache to end");
    };
    let _exclusive_lock = if args.dry_run { None } else { Some(store.lock_exclusive(on_wait)?) };
    let usage = CacheUsage::of(&store);
    let mut inventory = store.plan_gc();
    let candidates = least_recently_used_first(&store, &usage, inventory.results.keys().copied());

    let roots = GcRoots::find(args, &store, &usage)?;
    inventory.keep_blobs_if(|hash| roots.mentions.contains(hash));
    for hash in fetched_blobs_to_keep(args, &store, &usage, &roots) {
        inventory.keep_blob(hash);
    }
    // Results leave only the inventory here. Nothing is deleted before `delete_garbage`.
    let mut plan = RemovalPlan { unreadable: inventory.unreadable, ..RemovalPlan::default() };
    for candidate in candidates {
        match candidate.decide(args, &roots, inventory.kept_bytes) {
            GcDecision::KeepWithinLimits => {}
            GcDecision::KeepForOthers => plan.kept_for_others += 1,
            GcDecision::KeepAsCurrent => plan.kept_as_current += 1,
            GcDecision::KeepAsMentioned => plan.kept_as_mentioned += 1,
            GcDecision::KeepInDoubt(pipeline) => {
                *plan.kept_in_doubt.entry(pipeline.clone()).or_default() += 1;
            }
            GcDecision::Remove => {
                if let Some((record, freed_bytes)) = inventory.evict(candidate.key) {
                    plan.keys.push(candidate.key);
                    plan.rows.push(candidate.dry_run_row(&record, freed_bytes)?);
                }
            }
        }
    }
    let abandoned = abandoned_work(args, &store, &roots);

    let abandoned_bytes: u64 =
        abandoned.iter().flat_map(SavedProgress::files).map(|file| file.len()).sum();
    let removed = counted(plan.keys.len(), "result");
    let freed = DecimalBytes(inventory.garbage_bytes() + abandoned_bytes);
    let remaining = format!(
        "{} in {}",
        DecimalBytes(inventory.kept_bytes),
        counted(inventory.results.len(), "result")
    );
    let mut lines = vec![];
    if args.dry_run {
        if !plan.rows.is_empty() {
            lines.push(terminal::table(&plan.rows) + "\n");
        }
        lines.push(format!("would remove {removed} and free {freed}, leaving {remaining}"));
    } else {
        inventory.delete_garbage(plan.keys.iter().copied())?;
        abandoned.iter().for_each(SavedProgress::remove);
        lines.push(format!("removed {removed} and freed {freed}, leaving {remaining}"));
    }
    lines.extend(kept_lines(args, &plan, &roots));
    writeln!(std::io::stdout(), "{}", lines.join("\n"))?;
    Ok(())
}

/// A stored result that might be removed.
struct GcCandidate<'a> {
    key: Hash,
    /// What the run records say about it, if any of them mentions it.
    used: Option<&'a ResultUsage>,
    /// The later of when it was made and when a run last used it.
    last_used: SystemTime,
}

/// Whether to remove a result, or else why it is kept.
enum GcDecision<'a> {
    /// It is newer than `--older-than`, or the cache already fits in `--max-size`.
    KeepWithinLimits,
    /// A protected pipeline has used it, or may have.
    KeepForOthers,
    KeepAsCurrent,
    /// A lock file or a `pin` names it.
    KeepAsMentioned,
    /// This pipeline has used it, and may still want it.
    KeepInDoubt(&'a String),
    Remove,
}

impl<'a> GcCandidate<'a> {
    /// Decides about this result, where `cache_bytes` is the size of all results that remain so far.
    fn decide(&self, args: &GcArgs, roots: &GcRoots, cache_bytes: u64) -> GcDecision<'a> {
        let age = self.last_used.elapsed().unwrap_or_default();
        let is_too_recent = args.older_than.is_some_and(|min_age| age < min_age);
        let cache_fits = args.max_size.is_some_and(|max_size| cache_bytes <= max_size);
        let belongs_to_others = match self.used {
            Some(used) => roots.has_protected_user(used),
            // A result that no run record mentions could be any project's.
            None => !args.other_projects,
        };
        let mut users = self.used.into_iter().flat_map(|used| &used.pipelines);
        if is_too_recent || cache_fits {
            GcDecision::KeepWithinLimits
        } else if belongs_to_others {
            GcDecision::KeepForOthers
        } else if roots.current_keys.contains(&self.key) {
            GcDecision::KeepAsCurrent
        } else if roots.mentions.contains(self.key) {
            GcDecision::KeepAsMentioned
        } else if let Some(user) = users.find(|user| roots.doubtful_pipelines.contains_key(user)) {
            GcDecision::KeepInDoubt(user)
        } else {
            GcDecision::Remove
        }
    }

    fn dry_run_row(&self, record: &StageRecord, freed_bytes: u64) -> Result<Row> {
        to_row(json!({
            "pipeline": self.used.map(|used| &used.pipelines[0]),
            "stage": self.used.map_or(&record.op, |used| &used.last_stage),
            "key": short_hash(&self.key.to_string()),
            "last run": self.used.map(|used| used.last_run),
            "frees": DecimalBytes(freed_bytes).to_string(),
        }))
    }
}

/// The results to remove, and how many were kept although the limits allowed their removal.
#[derive(Default)]
struct RemovalPlan {
    keys: Vec<Hash>,
    /// The row that `--dry-run` prints for each of `keys`.
    rows: Vec<Row>,
    kept_for_others: usize,
    kept_as_current: usize,
    kept_as_mentioned: usize,
    /// The count for each of `GcRoots::doubtful_pipelines`.
    kept_in_doubt: BTreeMap<String, usize>,
    unreadable: usize,
}

fn least_recently_used_first<'a>(
    store: &Store,
    usage: &'a CacheUsage,
    keys: impl Iterator<Item = Hash>,
) -> Vec<GcCandidate<'a>> {
    let mut candidates = vec![];
    for key in keys {
        let used = usage.by_key.get(&key);
        let last_used =
            used.map(|used| used.last_used_at).max(store.record_time(key)).unwrap_or(UNIX_EPOCH);
        candidates.push(GcCandidate { key, used, last_used });
    }
    candidates.sort_by_key(|candidate| {
        (candidate.used.map(|used| used.last_run), candidate.last_used, candidate.key.to_string())
    });
    candidates
}

/// Returns a line for each reason that results were kept.
fn kept_lines(args: &GcArgs, plan: &RemovalPlan, roots: &GcRoots) -> Vec<String> {
    let mut lines = vec![];
    if plan.kept_for_others > 0 {
        let results = counted(plan.kept_for_others, "result");
        lines.push(if args.pipelines.is_empty() {
            format!("kept {results} that other projects have used; --other-projects includes them")
        } else {
            format!("kept {results} that other pipelines have used")
        });
    }
    if plan.kept_as_current > 0 {
        let results = counted(plan.kept_as_current, "result");
        lines.push(format!("kept {results} still current; --current includes them"));
    }
    if plan.kept_as_mentioned > 0 {
        let results = counted(plan.kept_as_mentioned, "result");
        lines.push(format!(
            "kept {results} that a lock file or a `pin` names; --current includes them"
        ));
    }
    for (pipeline, &count) in &plan.kept_in_doubt {
        lines.push(terminal::printable(&format!(
            "kept {} that {pipeline} may still need, since it cannot be planned ({}); --current includes them",
            counted(count, "result"),
            roots.doubtful_pipelines[pipeline]
        )));
    }
    if plan.unreadable > 0 {
        let results = counted(plan.unreadable, "result");
        lines.push(format!(
            "kept {results} whose record cannot be read; see `tunegraph cache verify`"
        ));
    }
    lines
}

/// Returns the checkpoints and other unfinished work to remove. No record says whose such work is,
/// so by default it is removed only when it is long abandoned, or when the owner does not matter.
fn abandoned_work(args: &GcArgs, store: &Store, roots: &GcRoots) -> Vec<SavedProgress> {
    if !args.pipelines.is_empty() {
        return vec![];
    }
    let default_age = if args.other_projects { Duration::ZERO } else { ABANDONED_AFTER };
    let min_age = args.older_than.unwrap_or(default_age);
    let is_old = |file: std::fs::Metadata| {
        file.modified().is_ok_and(|modified| modified.elapsed().unwrap_or_default() >= min_age)
    };
    store
        .all_partial_work()
        .filter(|work| !roots.current_keys.contains(&work.key()) && work.files().all(is_old))
        .collect()
}

/// Returns the blobs from a remote that are still needed although no stored result refers to them.
/// They are the files of results that were fetched only in part, and the sources that an adopted
/// lock stands in for.
fn fetched_blobs_to_keep(
    args: &GcArgs,
    store: &Store,
    usage: &CacheUsage,
    roots: &GcRoots,
) -> Vec<Hash> {
    let remote_cache = RemoteCache::new(store, &(), None, true);
    let base_folder = store.parent_folder().unwrap_or_default();
    let mut blobs = vec![];
    for (key, used) in &usage.by_key {
        let is_kept = roots.current_keys.contains(key)
            || roots.mentions.contains(*key)
            || roots.has_protected_user(used);
        if is_kept && let Some((_, record)) = remote_cache.lazy_result(*key) {
            blobs.extend(record.blobs());
        }
    }
    for pipeline in recorded_pipelines(usage) {
        let is_kept = !args.current || roots.protected_pipelines.contains(pipeline);
        if is_kept
            && let Some(adoption) = lock_file::load_adoption(store, &base_folder.join(pipeline))
        {
            blobs.extend(adoption.lacked);
        }
    }
    blobs
}
