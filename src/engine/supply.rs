//! Results and blobs from remotes. A result is taken on its record alone, as a promise, and each of its
//! blobs is fetched when something reads it.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Observer, ProgressUpdate};
use crate::store::remote::{Address, Found, Remote};
use crate::store::{Hash, Outputs, Record, Store};

const PROMISES: &str = "promises";

#[derive(Serialize, Deserialize)]
struct LazyResult {
    remote: Address,
    record: Value,
}

/// A blob that was promised cannot be had.
#[derive(Debug)]
pub struct Lost;

impl std::fmt::Display for Lost {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(
            "a result on a remote cannot be had now; `tunegraph run FILE STAGE` makes it here",
        )
    }
}

impl std::error::Error for Lost {}

pub struct RemoteCache<'a> {
    store: &'a Store,
    observer: &'a dyn Observer,
    /// The one that is asked for results. Others are asked only for what they once promised.
    named: Option<Address>,
    is_offline: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// `None` until it is first needed. An error is why it is of no use.
    remotes: IndexMap<Address, Option<Result<Arc<Remote>, String>>>,
    promised: HashMap<Hash, (Address, Record)>,
    lost: HashSet<Hash>,
}

impl<'a> RemoteCache<'a> {
    pub fn new(
        store: &'a Store,
        observer: &'a dyn Observer,
        named: Option<Address>,
        is_offline: bool,
    ) -> Self {
        let supply = Self { store, observer, named, is_offline, state: Mutex::default() };
        supply.named.iter().for_each(|address| supply.meet(address));
        supply
    }

    /// Makes it one of those that blobs are looked for on.
    pub fn meet(&self, address: &Address) {
        let is_barred = self.is_offline && matches!(address, Address::Url(_));
        let barred = is_barred.then(|| Err("the run is offline".to_owned()));
        self.state().remotes.entry(address.clone()).or_insert(barred);
    }

    /// The record that an earlier run took from a remote, whether or not it can still be used.
    pub fn remembered(&self, key: Hash) -> Option<(Address, Record)> {
        let LazyResult { remote, record } = self.store.recall(PROMISES, key)?;
        Some((remote, Record::unsealed(key, record)?))
    }

    /// With `locked`, only a result with those outputs will do.
    pub(super) fn result(
        &self,
        stage: &str,
        key: Hash,
        locked: Option<&Outputs>,
    ) -> Option<Record> {
        let is_as_locked =
            |record: &Record| locked.is_none_or(|outputs| record.output_hashes() == *outputs);
        let can_be_kept = |(address, record): &(Address, Record)| {
            self.meet(address);
            let state = self.state();
            record.blobs().all(|hash| !state.lost.contains(&hash) || self.store.has_blob(hash))
        };
        let asked = || {
            let address = self.named.as_ref()?;
            let fault = match self.ask(stage, address, |remote| remote.record(key, locked)).ok()? {
                Found::Whole(record) if is_as_locked(&record) => {
                    return Some((address.clone(), record));
                }
                Found::Whole(_) => "has other bytes than the lock file says",
                Found::Damaged => "is damaged",
                Found::Absent => return None,
            };
            self.observer.warn(stage, &format!("its result on {address} {fault}, and is not used"));
            None
        };
        let remembered = self.remembered(key).filter(|(_, record)| is_as_locked(record));
        let (address, record) =
            remembered.filter(can_be_kept).or_else(|| asked().filter(can_be_kept))?;
        self.state().promised.insert(key, (address, record.clone()));
        Some(record)
    }

    /// Lets later commands find a result that `result` gave. Once all of it is here, it is one like any other.
    pub(super) fn keep(&self, key: Hash) -> Result<()> {
        let Some((remote, record)) = self.state().promised.get(&key).cloned() else {
            return Ok(());
        };
        if record.blobs().all(|hash| self.store.has_blob(hash)) {
            self.store.put_record(key, &record)?;
            self.store.forget(PROMISES, key);
        } else if self
            .remembered(key)
            .is_none_or(|(from, known)| from != remote || known.outputs != record.outputs)
        {
            self.store.remember(
                PROMISES,
                key,
                &LazyResult { remote, record: record.sealed(key)? },
            )?;
        }
        Ok(())
    }

    /// Where a blob of some result can be read. If it cannot be had, this command believes no promise of it
    /// again. Nor do later ones, unless a remote was only out of reach.
    pub(super) fn blob(&self, stage: &str, hash: Hash) -> Result<PathBuf> {
        let owners = |state: &State| {
            let owning = state
                .promised
                .iter()
                .filter(|(_, (_, record))| record.blobs().any(|own| own == hash));
            Vec::from_iter(owning.map(|(key, _)| *key))
        };
        if self.state().promised.is_empty() {
            return Ok(self.store.blob(hash));
        }
        self.fetch(stage, hash).map_err(|why| {
            let mut state = self.state();
            if state.lost.insert(hash) {
                self.observer
                    .warn(stage, &format!("a file that it needs cannot be fetched: {why}"));
            }
            if !state.remotes.values().any(|remote| matches!(remote, Some(Err(_)))) {
                owners(&state).into_iter().for_each(|key| self.store.forget(PROMISES, key));
            }
            Lost.into()
        })
    }

    pub fn here(&self, hash: Hash) -> Option<PathBuf> {
        self.store.has_blob(hash).then(|| self.store.blob(hash))
    }

    /// An error says what each remote had in its place.
    pub fn fetch(&self, stage: &str, hash: Hash) -> Result<PathBuf, String> {
        if let Some(path) = self.here(hash) {
            return Ok(path);
        }
        let watcher = |done, total| {
            self.observer.progress(stage, ProgressUpdate { done, total, unit: "bytes", detail: "" })
        };
        let (addresses, mut faults) =
            (Vec::from_iter(self.state().remotes.keys().cloned()), vec![]);
        for address in addresses {
            faults.push(
                match self.ask(stage, &address, |remote| remote.fetch(hash, self.store, &watcher)) {
                    Ok(Found::Whole(())) => return Ok(self.store.blob(hash)),
                    Ok(Found::Damaged) => {
                        format!("it is damaged on {address}, which `cache push --overwrite` mends")
                    }
                    Ok(Found::Absent) => format!("it is not on {address}"),
                    Err(why) => format!("{address} cannot be used: {why}"),
                },
            );
        }
        Err(if faults.is_empty() {
            "no remote is known to have it".to_owned()
        } else {
            faults.join("; ")
        })
    }

    pub(super) fn losses(&self) -> usize {
        self.state().lost.len()
    }

    /// Why the named remote is of no use, if it has proved so.
    pub fn failure(&self) -> Option<String> {
        self.state().remotes.get(self.named.as_ref()?)?.clone()?.err()
    }

    /// A remote that fails is warned of once, and not asked again.
    fn ask<T>(
        &self,
        stage: &str,
        address: &Address,
        request: impl FnOnce(&Remote) -> Result<T>,
    ) -> Result<T, String> {
        let known = self.state().remotes[address].clone().transpose()?;
        let remote = known.map_or_else(|| Remote::open(address).map(Arc::new), Ok);
        let answer = remote.and_then(|remote| {
            self.state().remotes[address].get_or_insert(Ok(remote.clone()));
            request(&remote)
        });
        answer.map_err(|error| {
            let why = format!("{error:#}");
            if !matches!(self.state().remotes[address].replace(Err(why.clone())), Some(Err(_))) {
                self.observer.warn(stage, &format!("going on without the remote {address}: {why}"));
            }
            why
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
