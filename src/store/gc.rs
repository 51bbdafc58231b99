//! Removing results, and then whatever only they needed. Replies and run records are never removed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;

use super::view::view_name;
use super::{FORMAT, Hash, Record, Store};

/// The results in a store, from which some are struck before anything is removed.
pub struct Inventory<'a> {
    store: &'a Store,
    pub results: HashMap<Hash, Record>,
    /// Each blob's size, and how many results need it.
    blobs: HashMap<Hash, (u64, usize)>,
    /// In the blobs that the results need.
    pub bytes: u64,
}

/// Its outputs, and the downloads that it was made from.
fn needs(record: &Record) -> HashSet<Hash> {
    let named = record.facts.values().filter_map(|fact| Hash::try_from(fact.value.clone()).ok());
    record.blobs().chain(named).collect()
}

impl Store {
    pub fn inventory(&self) -> Inventory<'_> {
        let size = |hash| std::fs::metadata(self.blob(hash)).map_or(0, |file| file.len());
        let mut blobs =
            HashMap::from_iter(self.shelved("blobs").map(|hash| (hash, (size(hash), 0))));
        let results: HashMap<Hash, Record> =
            self.shelved("records").filter_map(|key| Some((key, self.record(key)?))).collect();
        for hash in results.values().flat_map(needs) {
            blobs.entry(hash).and_modify(|(_, users): &mut (u64, usize)| *users += 1);
        }
        let bytes = blobs.values().filter(|(_, users)| *users > 0).map(|(size, _)| size).sum();
        Inventory { store: self, results, blobs, bytes }
    }

    pub fn made_at(&self, key: Hash) -> Option<SystemTime> {
        std::fs::metadata(self.path("records", key)).ok()?.modified().ok()
    }
}

impl Inventory<'_> {
    /// Returns the result, and the bytes that only it needed.
    pub fn strike(&mut self, key: Hash) -> Option<(Record, u64)> {
        let (record, before) = (self.results.remove(&key)?, self.bytes);
        for hash in needs(&record) {
            if let Some((size, users)) = self.blobs.get_mut(&hash) {
                *users -= 1;
                self.bytes -= if *users == 0 { *size } else { 0 };
            }
        }
        Some((record, before - self.bytes))
    }

    /// Keeps a blob although no result here may need it.
    pub fn spare(&mut self, hash: Hash) {
        if let Some((size, users)) = self.blobs.get_mut(&hash) {
            self.bytes += if *users == 0 { *size } else { 0 };
            *users += 1;
        }
    }

    /// What `collect` would free.
    pub fn spare_bytes(&self) -> u64 {
        self.blobs.values().map(|(size, _)| size).sum::<u64>() - self.bytes
    }

    /// Removes all that is not listed or needed. The caller holds `Store::occupy`.
    pub fn collect(self, struck: impl IntoIterator<Item = Hash>) -> Result<()> {
        let (store, own) = (self.store, self.store.root.join(FORMAT));
        // Records go first, so that being interrupted leaves none without its blobs.
        struck.into_iter().try_for_each(|key| fs_err::remove_file(store.path("records", key)))?;
        for (&hash, _) in self.blobs.iter().filter(|(_, (_, users))| *users == 0) {
            fs_err::remove_file(store.blob(hash))?;
            store.forget_stamp(&store.blob(hash));
        }
        let viewed: HashSet<PathBuf> =
            self.results.values().map(|record| own.join("views").join(view_name(record))).collect();
        entries(&own.join("views"))
            .filter(|view| !viewed.contains(view))
            .try_for_each(fs_err::remove_dir_all)?;
        let links = entries(&store.root.join("latest")).flat_map(|pipeline| entries(&pipeline));
        let is_ours = |link: &PathBuf| {
            link.read_link().is_ok_and(|target| target.starts_with(Path::new("../..").join(FORMAT)))
        };
        links.filter(|link| is_ours(link) && !link.exists()).try_for_each(fs_err::remove_file)?;
        store.sweep();
        entries(&own.join("locks")).try_for_each(fs_err::remove_dir_all)?;
        Ok(())
    }
}

pub(super) fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}
