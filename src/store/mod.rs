//! Implements the cache on disk: a content-addressed store of blobs, and a record for each cache key.
//!
//! Blobs and records are written under a temporary name, synced and then renamed, and a record is
//! written after its blobs. A reader therefore sees a complete result or none, even if the writer
//! was killed. `layout` lists the folders.

pub mod gc;
mod hash;
mod layout;
mod lock;
pub mod partial;
mod record;
pub mod remote;
pub mod runs;
mod stamp;
pub mod usage;
mod verify;
mod view;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::hash::{Hash, MIN_PIN_DIGITS};
pub use self::layout::FORMAT_FOLDER;
use self::layout::{BLOBS, RECORDS, hashes_in_shard, list_folder, object_name};
pub use self::record::{
    Artifact, KeyFact, KeyFacts, Metrics, OutputHashes, StageRecord, StoredFile,
};
pub use self::stamp::FileStamp;

/// A local cache folder. It holds no state in memory, and several processes may use it at once.
pub struct Store {
    root: PathBuf,
}

/// Whether a write must survive a power failure.
#[derive(PartialEq)]
enum Durability {
    Synced,
    Unsynced,
}

impl Store {
    /// Returns the store at `root`. Nothing is created on disk until something is stored.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Returns the canonical path of the folder that contains the cache.
    pub fn parent_folder(&self) -> Option<PathBuf> {
        std::fs::canonicalize(std::path::absolute(&self.root).ok()?.parent()?).ok()
    }

    /// Returns `path` relative to the folder that contains the cache, so that it stays valid when
    /// that folder is moved. A path outside that folder is returned in full.
    pub fn portable_path(&self, path: &Path) -> PathBuf {
        let full = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let relative = self.parent_folder().and_then(|parent| full.strip_prefix(parent).ok());
        relative.unwrap_or(&full).to_owned()
    }

    /// Returns the record for `key` if all its blobs are present and intact, which is a cache hit.
    pub fn complete_record(&self, key: Hash) -> Option<StageRecord> {
        self.record(key).filter(|record| record.blobs().all(|hash| self.has_blob(hash)))
    }

    /// Returns the record for `key`, whether or not its blobs are still there.
    pub fn record(&self, key: Hash) -> Option<StageRecord> {
        StageRecord::from_stored_json(key, self.get_json(RECORDS, key)?)
    }

    /// Returns when the record for `key` was written.
    pub fn record_time(&self, key: Hash) -> Option<SystemTime> {
        std::fs::metadata(self.object_path(RECORDS, key)).ok()?.modified().ok()
    }

    /// Returns the keys that have a record and start with these hexadecimal digits.
    pub fn keys_with_prefix(&self, prefix: &str) -> Vec<Hash> {
        let shard = self.folder(RECORDS).join(prefix.get(..2).unwrap_or(prefix));
        hashes_in_shard(&shard).filter(|key| key.to_string().starts_with(prefix)).collect()
    }

    /// Stores a record. Its blobs must be stored first.
    pub fn put_record(&self, key: Hash, record: &StageRecord) -> Result<()> {
        self.put_json_durably(RECORDS, key, &record.to_stored_json(key)?)
    }

    /// Returns the path of the blob with this hash, whether or not it exists.
    pub fn blob_path(&self, hash: Hash) -> PathBuf {
        self.object_path(BLOBS, hash)
    }

    /// Returns whether the blob exists and its content still has this hash.
    pub fn has_blob(&self, hash: Hash) -> bool {
        self.hash_file(&self.blob_path(hash)).is_ok_and(|(actual, _)| actual == hash)
    }

    /// Moves a file from a scratch folder into the store, and returns its hash.
    pub fn put_blob(&self, file: &Path) -> Result<Hash> {
        let hash = Hash::of_file(file)?;
        if !self.has_blob(hash) {
            let blob = self.blob_path(hash);
            crate::platform::sync(file)?;
            crate::platform::make_read_only(file)?;
            let folder = create_parent(&blob)?;
            fs_err::rename(file, &blob)?;
            crate::platform::sync(folder)?;
            self.memoize_hash(&blob, FileStamp::of(&blob)?, hash)?;
        }
        Ok(hash)
    }

    /// Reads a small JSON object. Returns `None` if it is missing or unreadable.
    pub fn get_json<T: DeserializeOwned>(&self, namespace: &str, name: Hash) -> Option<T> {
        serde_json::from_slice(&std::fs::read(self.object_path(namespace, name)).ok()?).ok()
    }

    /// Writes a small JSON object atomically, without syncing it to disk.
    pub fn put_json(&self, namespace: &str, name: Hash, value: &impl Serialize) -> Result<()> {
        self.write_json(&self.object_path(namespace, name), value, Durability::Unsynced)
    }

    /// Writes as `put_json` does, and syncs. Use it for what would cost time or money to get again.
    pub fn put_json_durably(
        &self,
        namespace: &str,
        name: Hash,
        value: &impl Serialize,
    ) -> Result<()> {
        self.write_json(&self.object_path(namespace, name), value, Durability::Synced)
    }

    /// Removes a JSON object, and ignores any failure.
    pub fn remove_json(&self, namespace: &str, name: Hash) {
        let _ = std::fs::remove_file(self.object_path(namespace, name));
    }

    /// Creates and returns the folder that cluster jobs write their logs to.
    pub fn create_logs_folder(&self) -> Result<PathBuf> {
        let folder = self.create_gitignored(FORMAT_FOLDER)?.join("logs");
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    /// Returns the path of one of the folders of the current format.
    fn folder(&self, name: &str) -> PathBuf {
        self.root.join(FORMAT_FOLDER).join(name)
    }

    fn object_path(&self, namespace: &str, name: Hash) -> PathBuf {
        self.root.join(object_name(namespace, name))
    }

    /// Returns the names of all the objects in a namespace.
    fn list_objects(&self, namespace: &str) -> impl Iterator<Item = Hash> + use<> {
        list_folder(&self.folder(namespace)).flat_map(|shard| hashes_in_shard(&shard))
    }

    /// Creates a top-level folder of the cache, with a `.gitignore` that keeps it out of git.
    fn create_gitignored(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(name);
        if !folder.join(".gitignore").exists() {
            fs_err::create_dir_all(&folder)?;
            fs_err::write(folder.join(".gitignore"), "*\n")?;
        }
        Ok(folder)
    }

    fn write_json(
        &self,
        path: &Path,
        value: &impl Serialize,
        durability: Durability,
    ) -> Result<()> {
        self.create_gitignored(FORMAT_FOLDER)?;
        create_parent(path)?;
        let mut file = crate::atomic_file::create_beside(path)?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        if durability == Durability::Synced {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        Ok(())
    }
}

/// Creates and returns the folder that `path` is in.
fn create_parent(path: &Path) -> Result<&Path> {
    let parent = path.parent().unwrap_or(Path::new("."));
    fs_err::create_dir_all(parent)?;
    Ok(parent)
}
