//! The cache on disk: a record for each key, and a read-only blob for each hash.
//!
//! Everything is built under another name, synced and renamed, and a record goes in after its
//! blobs. A reader therefore sees a whole result or none, whenever a writer died.

mod gc;
mod hash;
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
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::hash::Hash;
pub use self::record::{Artifact, Fact, Facts, Metrics, Outputs, Record, StoredFile};
pub use self::stamp::Stamp;

/// The folder of this format, inside the cache.
pub const FORMAT: &str = "v1";

pub struct Store {
    root: PathBuf,
}

impl Store {
    /// Creates nothing until something is stored.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The folder that holds the cache.
    pub fn here(&self) -> Option<PathBuf> {
        std::fs::canonicalize(std::path::absolute(&self.root).ok()?.parent()?).ok()
    }

    /// `path` as seen from the folder that holds the cache if it is inside that, and otherwise in full.
    pub fn path_from_here(&self, path: &Path) -> PathBuf {
        let full = std::fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        self.here().and_then(|here| Some(full.strip_prefix(here).ok()?.to_owned())).unwrap_or(full)
    }

    /// The result for `key`, unless there is none or part of it is gone or damaged.
    pub fn result(&self, key: Hash) -> Option<Record> {
        self.record(key).filter(|record| record.blobs().all(|hash| self.has_blob(hash)))
    }

    /// The record for `key`, whether or not its blobs are still there.
    pub fn record(&self, key: Hash) -> Option<Record> {
        Record::unsealed(key, self.recall("records", key)?)
    }

    /// The keys of the records that start with these hexadecimal digits.
    pub fn keys_from(&self, start: &str) -> Vec<Hash> {
        let folder = self.root.join(FORMAT).join("records").join(start.get(..2).unwrap_or(start));
        names_in(&folder).filter(|key| key.to_string().starts_with(start)).collect()
    }

    /// The names of all that is on a shelf.
    fn shelved(&self, shelf: &str) -> impl Iterator<Item = Hash> + use<> {
        gc::entries(&self.root.join(FORMAT).join(shelf)).flat_map(|folder| names_in(&folder))
    }

    pub fn put_record(&self, key: Hash, record: &Record) -> Result<()> {
        self.write_json(&self.path("records", key), &record.sealed(key)?, true)
    }

    pub fn blob(&self, hash: Hash) -> PathBuf {
        self.path("blobs", hash)
    }

    pub fn has_blob(&self, hash: Hash) -> bool {
        self.hash_file(&self.blob(hash)).is_ok_and(|(found, _)| found == hash)
    }

    /// Moves a file from a scratch folder into the store.
    pub fn put_blob(&self, file: &Path) -> Result<Hash> {
        let hash = Hash::of_file(file)?;
        if !self.has_blob(hash) {
            let blob = self.blob(hash);
            fs_err::File::open(file)?.sync_all()?;
            fs_err::set_permissions(file, PermissionsExt::from_mode(0o444))?;
            let folder = self.create_parent(&blob)?;
            fs_err::rename(file, &blob)?;
            fs_err::File::open(folder)?.sync_all()?;
            self.vouch(&blob, Stamp::of(&blob)?, hash)?;
        }
        Ok(hash)
    }

    /// A small note on a `shelf`. One that is missing or unreadable is simply not known.
    pub fn recall<T: DeserializeOwned>(&self, shelf: &str, name: Hash) -> Option<T> {
        serde_json::from_slice(&std::fs::read(self.path(shelf, name)).ok()?).ok()
    }

    pub fn remember(&self, shelf: &str, name: Hash, note: &impl Serialize) -> Result<()> {
        self.write_json(&self.path(shelf, name), note, false)
    }

    /// As `remember`, for what could not be had again for nothing.
    pub fn preserve(&self, shelf: &str, name: Hash, note: &impl Serialize) -> Result<()> {
        self.write_json(&self.path(shelf, name), note, true)
    }

    pub fn forget(&self, shelf: &str, name: Hash) {
        let _ = std::fs::remove_file(self.path(shelf, name));
    }

    /// Where the jobs of a cluster write what they say.
    pub fn logs(&self) -> Result<PathBuf> {
        let folder = self.create_ignored(FORMAT)?.join("logs");
        fs_err::create_dir_all(&folder)?;
        Ok(folder)
    }

    fn path(&self, shelf: &str, name: Hash) -> PathBuf {
        self.root.join(place(shelf, name))
    }

    fn create_parent<'a>(&self, path: &'a Path) -> Result<&'a Path> {
        let parent = path.parent().unwrap_or(Path::new("."));
        fs_err::create_dir_all(parent)?;
        Ok(parent)
    }

    /// Keeps one of the cache's own folders out of git, whatever project it is in.
    fn create_ignored(&self, name: &str) -> Result<PathBuf> {
        let folder = self.root.join(name);
        if !folder.join(".gitignore").exists() {
            fs_err::create_dir_all(&folder)?;
            fs_err::write(folder.join(".gitignore"), "*\n")?;
        }
        Ok(folder)
    }

    fn write_json(&self, path: &Path, value: &impl Serialize, durable: bool) -> Result<()> {
        self.create_ignored(FORMAT)?;
        self.create_parent(path)?;
        let mut file = crate::atomic_file::beside(path)?;
        file.write_all(&serde_json::to_vec_pretty(value)?)?;
        if durable {
            file.as_file().sync_all()?;
        }
        file.persist(path)?;
        Ok(())
    }
}

/// From the top of a cache, or of a remote.
fn place(shelf: &str, name: Hash) -> String {
    let hex = name.to_string();
    format!("{FORMAT}/{shelf}/{}/{}", &hex[..2], &hex[2..])
}

/// The hashes in one folder of a shelf, whose own name is their first two digits.
fn names_in(folder: &Path) -> impl Iterator<Item = Hash> + use<> {
    gc::entries(folder).filter_map(|path| {
        let [start, rest] = [path.parent()?, &path]
            .map(|part| part.file_name().unwrap_or_default().to_string_lossy());
        Hash::try_from(format!("{start}{rest}")).ok()
    })
}
