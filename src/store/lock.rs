//! One process at a time builds a key. The lock is the operating system's, and dies with its holder.

use std::fs::TryLockError;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{FORMAT, Hash, Store};

/// The right to build a key, with an empty folder to do it in.
pub struct Claim {
    scratch: PathBuf,
    _lock: std::fs::File,
}

impl Claim {
    pub fn scratch(&self) -> &Path {
        &self.scratch
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // Whatever stays behind is swept by a later run.
        let _ = std::fs::remove_dir_all(&self.scratch);
    }
}

impl Store {
    /// Calls `waiting` first if someone else holds the key.
    pub fn claim(&self, key: Hash, waiting: impl FnOnce()) -> Result<Claim> {
        let lock = self.lock_file(key).with_context(|| {
            format!(
                "the cache at {} cannot be written; choose another with --cache-dir",
                self.root.display()
            )
        })?;
        let lock = take(lock, waiting)?;
        let scratch = self.scratch_folders().join(key.to_string());
        if scratch.exists() {
            fs_err::remove_dir_all(&scratch)?;
        }
        fs_err::create_dir_all(&scratch)?;
        Ok(Claim { scratch, _lock: lock })
    }

    /// Keeps `occupy` waiting until the returned file is dropped. A cache that cannot be written needs no guard.
    pub fn attend(&self, waiting: impl FnOnce()) -> Option<std::fs::File> {
        let lock = self.presence().ok()?;
        if let Err(TryLockError::WouldBlock) = lock.try_lock_shared() {
            waiting();
            lock.lock_shared().ok()?;
        }
        Some(lock)
    }

    /// Waits until no run attends, and keeps others out until the returned file is dropped.
    pub fn occupy(&self, waiting: impl FnOnce()) -> Result<std::fs::File> {
        take(self.presence()?, waiting)
    }

    fn presence(&self) -> Result<std::fs::File> {
        open(&self.create_ignored(FORMAT)?.join("in-use"))
    }

    /// Removes the scratch folders of processes that died, and the partial work of those that died
    /// just after storing their result.
    pub fn sweep(&self) {
        for entry in std::fs::read_dir(self.scratch_folders()).into_iter().flatten().flatten() {
            let key = Hash::try_from(entry.file_name().to_string_lossy().into_owned()).ok();
            if let Some(lock) = key.and_then(|key| self.lock_file(key).ok())
                && lock.try_lock().is_ok()
            {
                let partial = key.map(|key| self.partial(key));
                partial
                    .iter()
                    .filter(|partial| self.result(partial.key()).is_some())
                    .for_each(|partial| partial.remove());
                drop(Claim { scratch: entry.path(), _lock: lock });
            }
        }
    }

    fn scratch_folders(&self) -> PathBuf {
        self.root.join(FORMAT).join("scratch")
    }

    fn lock_file(&self, key: Hash) -> Result<std::fs::File> {
        self.create_ignored(FORMAT)?;
        let path = self.path("locks", key);
        self.create_parent(&path)?;
        open(&path)
    }
}

fn open(path: &Path) -> Result<std::fs::File> {
    Ok(fs_err::OpenOptions::new().create(true).read(true).append(true).open(path)?.into_file())
}

fn take(lock: std::fs::File, waiting: impl FnOnce()) -> Result<std::fs::File> {
    match lock.try_lock() {
        Err(TryLockError::WouldBlock) => {
            waiting();
            lock.lock()?;
        }
        other => other?,
    }
    Ok(lock)
}
