//! Coordinates the processes that share a cache, with file locks that the OS releases at exit.
//!
//! Each cache key has a lock, so that only one process builds it at a time. The whole store has a
//! readers-writer lock, which runs share and garbage collection takes exclusively.

use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::layout::{FORMAT_FOLDER, LOCKS, SCRATCH, list_folder};
use super::{Hash, Store, create_parent};

/// The exclusive right to build one cache key, with a scratch folder to build it in. Dropping it
/// removes the folder and then releases the lock.
pub struct KeyLock {
    scratch: PathBuf,
    _lock_file: File,
}

impl KeyLock {
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }
}

impl Drop for KeyLock {
    fn drop(&mut self) {
        // If this fails, `remove_stale_scratch` cleans up in a later run.
        let _ = std::fs::remove_dir_all(&self.scratch);
    }
}

impl Store {
    /// Locks `key`, and gives it an empty scratch folder. Calls `on_wait` first if it must block.
    pub fn lock_key(&self, key: Hash, on_wait: impl FnOnce()) -> Result<KeyLock> {
        let file = self.open_key_lock(key).with_context(|| {
            format!(
                "the cache at {} cannot be written; choose another with --cache-dir",
                self.root.display()
            )
        })?;
        let file = acquire_exclusive(file, on_wait)?;
        let scratch = self.folder(SCRATCH).join(key.to_string());
        if scratch.exists() {
            fs_err::remove_dir_all(&scratch)?;
        }
        fs_err::create_dir_all(&scratch)?;
        Ok(KeyLock { scratch, _lock_file: file })
    }

    /// Returns the scratch folder of `key`, if a process is building that key now.
    pub fn scratch_in_use(&self, key: Hash) -> Option<PathBuf> {
        let scratch =
            Some(self.folder(SCRATCH).join(key.to_string())).filter(|path| path.exists())?;
        let file = File::open(self.object_path(LOCKS, key)).ok()?;
        matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock)).then_some(scratch)
    }

    /// Keeps garbage collection out until the returned file is dropped. Calls `on_wait` first if it
    /// must block. Returns `None` for a cache that cannot be written, which needs no lock.
    pub fn lock_shared(&self, on_wait: impl FnOnce()) -> Option<File> {
        let file = self.open_store_lock().ok()?;
        if let Err(TryLockError::WouldBlock) = file.try_lock_shared() {
            on_wait();
            file.lock_shared().ok()?;
        }
        Some(file)
    }

    /// Waits until no other process uses the store, and keeps all of them out until the returned
    /// file is dropped. Calls `on_wait` first if it must block.
    pub fn lock_exclusive(&self, on_wait: impl FnOnce()) -> Result<File> {
        acquire_exclusive(self.open_store_lock()?, on_wait)
    }

    /// Removes the scratch folders of processes that died. If one died just after it stored its
    /// result, its partial work is removed too.
    pub fn remove_stale_scratch(&self) {
        for scratch in list_folder(&self.folder(SCRATCH)) {
            let name = scratch.file_name().unwrap_or_default().to_string_lossy();
            // A lock that can be taken shows that the folder's owner is gone.
            if let Ok(key) = Hash::try_from(name.into_owned())
                && let Ok(file) = self.open_key_lock(key)
                && file.try_lock().is_ok()
            {
                if self.complete_record(key).is_some() {
                    self.partial_work(key).remove();
                }
                drop(KeyLock { scratch, _lock_file: file });
            }
        }
    }

    fn open_store_lock(&self) -> Result<File> {
        open_lock_file(&self.create_gitignored(FORMAT_FOLDER)?.join("in-use"))
    }

    fn open_key_lock(&self, key: Hash) -> Result<File> {
        self.create_gitignored(FORMAT_FOLDER)?;
        let path = self.object_path(LOCKS, key);
        create_parent(&path)?;
        open_lock_file(&path)
    }
}

fn open_lock_file(path: &Path) -> Result<File> {
    Ok(fs_err::OpenOptions::new().create(true).read(true).append(true).open(path)?.into_file())
}

fn acquire_exclusive(file: File, on_wait: impl FnOnce()) -> Result<File> {
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => {
            on_wait();
            file.lock()?;
        }
        other => other?,
    }
    Ok(file)
}
