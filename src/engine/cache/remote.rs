//! Takes results from remote caches lazily, like Bazel's "build without the bytes".
//!
//! A remote result is accepted on its record alone. Each of its blobs is fetched only when
//! something reads it. If that fails, the blob is lost, and the scheduler runs its stage after all.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::observer::{Observer, ProgressUpdate};
use crate::store::remote::{RemoteAddress, RemoteLookup, RemoteStore};
use crate::store::{Hash, OutputHashes, StageRecord, Store};

/// The store's namespace for each `LazyResult`.
const LAZY_RESULTS_NAMESPACE: &str = "promises";

/// The stored form of a remote result whose blobs are not all here.
#[derive(Serialize, Deserialize)]
struct LazyResult {
    remote: RemoteAddress,
    /// The record, as `StageRecord::to_stored_json` writes it.
    record: Value,
}

/// The error for a blob of a remote result that cannot be fetched.
#[derive(Debug)]
pub struct LostBlobError;

impl std::fmt::Display for LostBlobError {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(
            "a result on a remote cannot be fetched now; `tunegraph run FILE STAGE` makes it here",
        )
    }
}

impl std::error::Error for LostBlobError {}

/// The remotes that one command may read from, and the results that it has taken from them.
///
/// In its methods, `stage` is the name under which progress and warnings are reported.
pub struct RemoteCache<'a> {
    store: &'a Store,
    observer: &'a dyn Observer,
    /// The remote that the user named. Only this one is asked for results, and others only for blobs.
    primary: Option<RemoteAddress>,
    is_offline: bool,
    state: Mutex<RemoteCacheState>,
}

/// What a `RemoteCache` has learnt during this command.
#[derive(Default)]
struct RemoteCacheState {
    /// The remotes, in the order in which they are asked for a blob.
    remotes: IndexMap<RemoteAddress, RemoteConnection>,
    /// The results that were taken from a remote, by key.
    accepted: HashMap<Hash, RemoteResult>,
    /// The blobs that could not be fetched.
    lost_blobs: HashSet<Hash>,
}

/// The state of the connection to one remote.
#[derive(Clone)]
enum RemoteConnection {
    /// The remote has not been needed yet.
    Unopened,
    Open(Arc<RemoteStore>),
    /// The remote cannot be used for this reason, and is not asked again.
    Failed(String),
}

/// A record, and the remote that should have its blobs.
#[derive(Clone)]
struct RemoteResult {
    remote: RemoteAddress,
    record: StageRecord,
}

impl<'a> RemoteCache<'a> {
    pub fn new(
        store: &'a Store,
        observer: &'a dyn Observer,
        primary: Option<RemoteAddress>,
        is_offline: bool,
    ) -> Self {
        let cache = Self { store, observer, primary, is_offline, state: Mutex::default() };
        if let Some(address) = &cache.primary {
            cache.add_remote(address);
        }
        cache
    }

    /// Adds a remote to those that are asked for blobs.
    pub fn add_remote(&self, address: &RemoteAddress) {
        let connection = if self.is_offline && matches!(address, RemoteAddress::Url(_)) {
            RemoteConnection::Failed("the run is offline".to_owned())
        } else {
            RemoteConnection::Unopened
        };
        self.state().remotes.entry(address.clone()).or_insert(connection);
    }

    /// Returns why the primary remote cannot be used, if it has failed.
    pub fn primary_failure(&self) -> Option<String> {
        match self.state().remotes.get(self.primary.as_ref()?)? {
            RemoteConnection::Failed(why) => Some(why.clone()),
            RemoteConnection::Unopened | RemoteConnection::Open(_) => None,
        }
    }

    /// Returns the record that an earlier command took from a remote, with that remote. Its blobs
    /// may no longer be available.
    pub fn lazy_result(&self, key: Hash) -> Option<(RemoteAddress, StageRecord)> {
        let LazyResult { remote, record } = self.store.get_json(LAZY_RESULTS_NAMESPACE, key)?;
        Some((remote, StageRecord::from_stored_json(key, record)?))
    }

    /// Finds a remote result for `key`: one that an earlier command took, or else one on the primary
    /// remote. If `locked_outputs` is given, only a result with those outputs is accepted.
    pub(super) fn find_result(
        &self,
        stage: &str,
        key: Hash,
        locked_outputs: Option<&OutputHashes>,
    ) -> Option<StageRecord> {
        let saved = self
            .lazy_result(key)
            .map(|(remote, record)| RemoteResult { remote, record })
            .filter(|saved| matches_lock(&saved.record, locked_outputs));
        if let Some(record) = saved.and_then(|saved| self.accept(key, saved)) {
            return Some(record);
        }
        self.accept(key, self.ask_primary(stage, key, locked_outputs)?)
    }

    /// Takes `result` as the result of `key`, unless one of its blobs is known to be lost.
    fn accept(&self, key: Hash, result: RemoteResult) -> Option<StageRecord> {
        self.add_remote(&result.remote);
        let mut state = self.state();
        let is_lost = |hash| state.lost_blobs.contains(&hash) && !self.store.has_blob(hash);
        if result.record.blobs().any(is_lost) {
            return None;
        }
        state.accepted.insert(key, result.clone());
        Some(result.record)
    }

    fn ask_primary(
        &self,
        stage: &str,
        key: Hash,
        locked_outputs: Option<&OutputHashes>,
    ) -> Option<RemoteResult> {
        let address = self.primary.as_ref()?;
        let reply = self.request(stage, address, |remote| remote.record(key, locked_outputs));
        let problem = match reply.ok()? {
            RemoteLookup::Found(record) if matches_lock(&record, locked_outputs) => {
                return Some(RemoteResult { remote: address.clone(), record });
            }
            RemoteLookup::Found(_) => "has other bytes than the lock file says",
            RemoteLookup::Damaged => "is damaged",
            RemoteLookup::Missing => return None,
        };
        self.observer.warn(stage, &format!("its result on {address} {problem}, and is not used"));
        None
    }

    /// Saves a result that `find_result` accepted, for later commands. It becomes an ordinary local
    /// result if all its blobs are here, and a `LazyResult` otherwise.
    pub(super) fn save_result(&self, key: Hash) -> Result<()> {
        let Some(RemoteResult { remote, record }) = self.state().accepted.get(&key).cloned() else {
            return Ok(());
        };
        if record.blobs().all(|hash| self.store.has_blob(hash)) {
            self.store.put_record(key, &record)?;
            self.store.remove_json(LAZY_RESULTS_NAMESPACE, key);
            return Ok(());
        }
        let is_saved = self.lazy_result(key).is_some_and(|(saved_remote, saved_record)| {
            saved_remote == remote && saved_record.outputs == record.outputs
        });
        if !is_saved {
            let lazy = LazyResult { remote, record: record.to_stored_json(key)? };
            self.store.put_json(LAZY_RESULTS_NAMESPACE, key, &lazy)?;
        }
        Ok(())
    }

    /// Returns the path of a blob that belongs to some result, after fetching it if need be. If it
    /// cannot be fetched, the error is `LostBlobError`.
    pub(in crate::engine) fn require_blob(&self, stage: &str, hash: Hash) -> Result<PathBuf> {
        if self.state().accepted.is_empty() {
            return Ok(self.store.blob_path(hash));
        }
        self.fetch_blob(stage, hash).map_err(|why| {
            self.mark_lost(stage, hash, &why);
            LostBlobError.into()
        })
    }

    /// Stops this command from accepting any result that needs the blob. Later commands forget
    /// those results too, unless a remote has failed, and so may still have the blob.
    fn mark_lost(&self, stage: &str, hash: Hash, why: &str) {
        let mut state = self.state();
        if state.lost_blobs.insert(hash) {
            self.observer.warn(stage, &format!("a file that it needs cannot be fetched: {why}"));
        }
        if state.remotes.values().any(RemoteConnection::has_failed) {
            return;
        }
        for (key, result) in &state.accepted {
            if result.record.blobs().any(|blob| blob == hash) {
                self.store.remove_json(LAZY_RESULTS_NAMESPACE, *key);
            }
        }
    }

    pub(in crate::engine) fn lost_blob_count(&self) -> usize {
        self.state().lost_blobs.len()
    }

    /// Returns the path of a blob, if it is in the local store.
    pub fn local_blob(&self, hash: Hash) -> Option<PathBuf> {
        self.store.has_blob(hash).then(|| self.store.blob_path(hash))
    }

    /// Returns the path of a blob, after fetching it from the first remote that has it if it is not
    /// here. The error says what went wrong with each remote.
    pub fn fetch_blob(&self, stage: &str, hash: Hash) -> Result<PathBuf, String> {
        if let Some(path) = self.local_blob(hash) {
            return Ok(path);
        }
        let on_progress =
            |done, total| self.observer.progress(stage, ProgressUpdate::bytes(done, total));
        let addresses: Vec<RemoteAddress> = self.state().remotes.keys().cloned().collect();
        let mut problems = vec![];
        for address in addresses {
            let reply = self.request(stage, &address, |remote| {
                remote.fetch_blob(hash, self.store, &on_progress)
            });
            problems.push(match reply {
                Ok(RemoteLookup::Found(())) => return Ok(self.store.blob_path(hash)),
                Ok(RemoteLookup::Damaged) => {
                    format!("it is damaged on {address}, which `cache push --overwrite` repairs")
                }
                Ok(RemoteLookup::Missing) => format!("it is not on {address}"),
                Err(why) => format!("{address} cannot be used: {why}"),
            });
        }
        if problems.is_empty() {
            return Err("no remote is known to have it".to_owned());
        }
        Err(problems.join("; "))
    }

    /// Sends one request to a remote. If the remote fails, the user is warned once, and it is not asked again.
    fn request<T>(
        &self,
        stage: &str,
        address: &RemoteAddress,
        send: impl FnOnce(&RemoteStore) -> Result<T>,
    ) -> Result<T, String> {
        let connection = self.state().remotes[address].clone();
        let remote = match connection {
            RemoteConnection::Failed(why) => return Err(why),
            RemoteConnection::Open(remote) => Ok(remote),
            RemoteConnection::Unopened => self.open(address),
        };
        remote.and_then(|remote| send(&remote)).map_err(|error| {
            let why = format!("{error:#}");
            let failed = RemoteConnection::Failed(why.clone());
            let previous = std::mem::replace(&mut self.state().remotes[address], failed);
            if !previous.has_failed() {
                self.observer.warn(stage, &format!("going on without the remote {address}: {why}"));
            }
            why
        })
    }

    fn open(&self, address: &RemoteAddress) -> Result<Arc<RemoteStore>> {
        let remote = Arc::new(RemoteStore::open(address)?);
        // Another thread may have opened this remote, or seen it fail, in the meantime.
        let connection = &mut self.state().remotes[address];
        if matches!(connection, RemoteConnection::Unopened) {
            *connection = RemoteConnection::Open(remote.clone());
        }
        Ok(remote)
    }

    fn state(&self) -> MutexGuard<'_, RemoteCacheState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl RemoteConnection {
    fn has_failed(&self) -> bool {
        matches!(self, Self::Failed(_))
    }
}

/// Returns whether a record has the outputs that the lock file requires, if it requires any.
pub(super) fn matches_lock(record: &StageRecord, locked_outputs: Option<&OutputHashes>) -> bool {
    locked_outputs.is_none_or(|outputs| record.output_hashes() == *outputs)
}
