//! Loads a pipeline's lock file, and remembers in the cache that it has been used.
//!
//! With `--locked` the lock is binding: every source must be as it records. Such a run also adopts
//! the lock, which means that later commands let it stand in for the files that this machine lacked,
//! even without the flag.

use std::path::Path;

use anyhow::{Result, anyhow, ensure};

use super::command_error::CommandError;
use crate::engine::lock::{ActiveLock, LockFile, LockedRunSettings};
use crate::engine::{Engine, RemoteCache};
use crate::pipeline::layers::read_text;
use crate::store::remote::RemoteAddress;
use crate::store::{Hash, Store};

/// The store's namespace for each pipeline's `LockedRunSettings`.
const ADOPTIONS_NAMESPACE: &str = "adopted";

/// Returns the lock if it is binding or has been adopted. Only a binding lock must be readable.
pub fn load(
    store: &Store,
    pipeline: &Path,
    is_binding: bool,
) -> Result<Option<ActiveLock>, CommandError> {
    let path = LockFile::path_for(pipeline);
    let adoption = load_adoption(store, pipeline);
    let lock = if is_binding {
        if !path.exists() {
            return Err(CommandError::Usage(format!(
                "there is no {}; `tunegraph lock {}` writes it",
                path.display(),
                pipeline.display()
            )));
        }
        Some(LockFile::read(&path).map_err(|error| CommandError::Usage(format!("{error:#}")))?)
    } else if adoption.is_some() {
        LockFile::read(&path).ok()
    } else {
        None
    };
    Ok(lock.map(|lock| ActiveLock::new(lock, path, is_binding, adoption.unwrap_or_default())))
}

/// Reads a file that the pipeline extends, where `depth` is 0 for its direct parent. If the file is
/// missing and the lock may stand in for it, the locked copy is fetched from a remote cache.
pub fn read_parent(
    locked: Option<&ActiveLock>,
    remote_cache: &RemoteCache,
    path: &Path,
    depth: usize,
) -> Result<String> {
    if let Some(locked) = locked
        && !path.exists()
        && let Some(parent) = locked.file.parents.get(depth)
        && locked.may_stand_in(parent.hash)
        && Path::new(&parent.origin.to_string()).file_name() == path.file_name()
    {
        if let Some(remote) = &locked.adoption.remote {
            remote_cache.add_remote(remote);
        }
        let copy = remote_cache.fetch_blob("", parent.hash).map_err(|reason| {
            anyhow!(
                "{} is not here, and {reason}; put it back, or have it pushed with \
                 `cache push --sources`",
                path.display()
            )
        })?;
        return read_text(&copy);
    }
    read_text(path)
}

/// Fails if `targets` need a source that differs from what a binding lock records.
pub fn ensure_no_drift(engine: &Engine, targets: &[usize]) -> Result<()> {
    let drifts = engine.drift_messages(targets);
    // The indent lines each message up with the first, which follows `error: `.
    ensure!(drifts.is_empty(), drifts.join("\n       "));
    Ok(())
}

/// Records which of the lock's files this machine lacks, and the remote that can supply them.
/// Without a `remote`, the one that was recorded earlier is kept.
pub fn save_adoption(
    engine: &Engine,
    store: &Store,
    pipeline: &Path,
    remote: Option<RemoteAddress>,
) {
    let remote = remote.or_else(|| load_adoption(store, pipeline)?.remote);
    let adoption = LockedRunSettings { remote, lacked: engine.absent_locked_files() };
    // A failure is ignored, because a read-only cache must still be usable.
    let _ = store.put_json(ADOPTIONS_NAMESPACE, adoption_key(store, pipeline), &adoption);
}

pub fn load_adoption(store: &Store, pipeline: &Path) -> Option<LockedRunSettings> {
    store.get_json(ADOPTIONS_NAMESPACE, adoption_key(store, pipeline))
}

fn adoption_key(store: &Store, pipeline: &Path) -> Hash {
    Hash::of_parts([store.portable_path(pipeline).as_os_str().as_encoded_bytes()])
}
