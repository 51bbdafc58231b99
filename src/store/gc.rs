//! Collects garbage: removes chosen results, and then the blobs and views that no result needs.
//!
//! Cached replies from remote services and the records of runs are never removed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::layout::{BLOBS, FORMAT_FOLDER, LATEST, LOCKS, RECORDS, VIEWS, list_folder};
use super::{Hash, MIN_PIN_DIGITS, StageRecord, Store};

/// The results and blobs of a store, with reference counts. Evicting a result changes only this
/// plan, and nothing is deleted before `delete_garbage`.
pub struct GcPlan<'a> {
    store: &'a Store,
    /// The results that are kept, by cache key.
    pub results: HashMap<Hash, StageRecord>,
    blobs: HashMap<Hash, RefCountedBlob>,
    /// The total size of the blobs that are kept.
    pub kept_bytes: u64,
    /// The number of records that cannot be read. They are kept, with the blobs that they may need.
    pub unreadable: usize,
}

/// The words of some texts that could be a hash, or the start of one.
#[derive(Default)]
pub struct MentionedHashes(HashSet<String>);

impl MentionedHashes {
    pub fn add(&mut self, text: &str) {
        let words = text.split(|c: char| !c.is_ascii_hexdigit());
        self.0.extend(words.filter(|word| word.len() >= MIN_PIN_DIGITS).map(str::to_lowercase));
    }

    pub fn contains(&self, hash: Hash) -> bool {
        let digits = hash.to_string();
        (MIN_PIN_DIGITS..=digits.len()).any(|length| self.0.contains(&digits[..length]))
    }
}

/// The size of a blob, and the number of references that keep it.
struct RefCountedBlob {
    size: u64,
    ref_count: usize,
}

/// Returns the blobs that a result keeps alive: its outputs, and the downloads that it was made from.
fn referenced_blobs(record: &StageRecord) -> HashSet<Hash> {
    let inputs = record.facts.values().filter_map(|fact| Hash::try_from(fact.value.clone()).ok());
    record.blobs().chain(inputs).collect()
}

impl Store {
    /// Returns a plan that keeps every readable result.
    pub fn plan_gc(&self) -> GcPlan<'_> {
        let mut plan = GcPlan {
            store: self,
            results: HashMap::new(),
            blobs: HashMap::new(),
            kept_bytes: 0,
            unreadable: 0,
        };
        for hash in self.list_objects(BLOBS) {
            let size = std::fs::metadata(self.blob_path(hash)).map_or(0, |metadata| metadata.len());
            plan.blobs.insert(hash, RefCountedBlob { size, ref_count: 0 });
        }
        let results: HashMap<Hash, StageRecord> =
            self.list_objects(RECORDS).filter_map(|key| Some((key, self.record(key)?))).collect();
        for hash in results.values().flat_map(referenced_blobs) {
            plan.keep_blob(hash);
        }
        let mut mentions = MentionedHashes::default();
        let mut may_need_any_blob = false;
        for key in self.list_objects(RECORDS).filter(|key| !results.contains_key(key)) {
            plan.unreadable += 1;
            match std::fs::read(self.object_path(RECORDS, key)) {
                Ok(bytes) => mentions.add(&String::from_utf8_lossy(&bytes)),
                Err(_) => may_need_any_blob = true,
            }
        }
        plan.keep_blobs_if(|hash| may_need_any_blob || mentions.contains(hash));
        plan.results = results;
        plan
    }
}

impl GcPlan<'_> {
    /// Drops a result from the plan. Returns its record, and the bytes that only it referenced.
    pub fn evict(&mut self, key: Hash) -> Option<(StageRecord, u64)> {
        let record = self.results.remove(&key)?;
        let mut freed_bytes = 0;
        for hash in referenced_blobs(&record) {
            if let Some(blob) = self.blobs.get_mut(&hash) {
                blob.ref_count -= 1;
                if blob.ref_count == 0 {
                    freed_bytes += blob.size;
                }
            }
        }
        self.kept_bytes -= freed_bytes;
        Some((record, freed_bytes))
    }

    /// Adds a reference to a blob, so that it is kept even if no result needs it.
    pub fn keep_blob(&mut self, hash: Hash) {
        if let Some(blob) = self.blobs.get_mut(&hash) {
            if blob.ref_count == 0 {
                self.kept_bytes += blob.size;
            }
            blob.ref_count += 1;
        }
    }

    pub fn keep_blobs_if(&mut self, is_wanted: impl Fn(Hash) -> bool) {
        let wanted: Vec<Hash> =
            self.blobs.keys().copied().filter(|&hash| is_wanted(hash)).collect();
        wanted.into_iter().for_each(|hash| self.keep_blob(hash));
    }

    /// Returns the bytes that `delete_garbage` would free.
    pub fn garbage_bytes(&self) -> u64 {
        self.blobs.values().map(|blob| blob.size).sum::<u64>() - self.kept_bytes
    }

    /// Deletes the evicted records, and all that no kept result needs. The caller must hold
    /// `Store::lock_exclusive`.
    pub fn delete_garbage(self, evicted_keys: impl IntoIterator<Item = Hash>) -> Result<()> {
        let store = self.store;
        // Records go first, so that an interruption leaves no record without its blobs.
        for key in evicted_keys {
            fs_err::remove_file(store.object_path(RECORDS, key))?;
        }
        for (&hash, _) in self.blobs.iter().filter(|(_, blob)| blob.ref_count == 0) {
            fs_err::remove_file(store.blob_path(hash))?;
            store.forget_hash(&store.blob_path(hash));
        }
        self.delete_unused_views()?;
        store.remove_stale_scratch();
        list_folder(&store.folder(LOCKS)).try_for_each(fs_err::remove_dir_all)?;
        Ok(())
    }

    /// Deletes the views of results that are gone, and the links under `latest` that led to them.
    fn delete_unused_views(&self) -> Result<()> {
        let store = self.store;
        let kept_views: HashSet<PathBuf> =
            self.results.values().map(|record| store.view_folder(record)).collect();
        for view in list_folder(&store.folder(VIEWS)).filter(|view| !kept_views.contains(view)) {
            fs_err::remove_dir_all(view)?;
        }
        // A link that leads anywhere else was made by the user, and is left alone.
        let own_prefix = Path::new("../..").join(FORMAT_FOLDER);
        for link in list_folder(&store.root.join(LATEST)).flat_map(|folder| list_folder(&folder)) {
            let is_ours = link.read_link().is_ok_and(|target| target.starts_with(&own_prefix));
            if is_ours && !link.exists() {
                fs_err::remove_file(link)?;
            }
        }
        Ok(())
    }
}
