//! Hashing a file only when it may have changed since it was last hashed.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::{Hash, Store};

/// Any write moves `changed`, which a program cannot set back as it can `modified`.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    size: u64,
    modified: (i64, i64),
    changed: (i64, i64),
    inode: u64,
}

#[derive(Serialize, Deserialize)]
struct Memo {
    stamp: Stamp,
    hash: Hash,
}

impl Stamp {
    pub fn of(path: &Path) -> Result<Self> {
        let file = fs_err::metadata(path)?;
        ensure!(file.is_file(), "{} is not a file", path.display());
        let (modified, changed) =
            ((file.mtime(), file.mtime_nsec()), (file.ctime(), file.ctime_nsec()));
        Ok(Self { size: file.len(), modified, changed, inode: file.ino() })
    }

    /// Waits until a further write would give another stamp: the file system's clock moves in ticks.
    /// False if that cannot be known, as when a file server's clock is ahead of ours.
    fn settle(self) -> bool {
        let (seconds, nanoseconds) = self.changed;
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let settled = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32) + tick;
        let wait = settled.duration_since(SystemTime::now()).unwrap_or_default();
        if wait <= tick {
            std::thread::sleep(wait);
        }
        wait <= tick
    }
}

impl Store {
    /// A file's hash, and the stamp that it had with those bytes.
    pub fn hash_file(&self, path: &Path) -> Result<(Hash, Stamp)> {
        let stamp = Stamp::of(path)?;
        let memo: Option<Memo> = self.recall("stamps", Self::memo_name(path)?);
        if let Some(memo) = memo.filter(|memo| memo.stamp == stamp) {
            return Ok((memo.hash, stamp));
        }
        let settled = stamp.settle();
        let hash = Hash::of_file(path)?;
        ensure!(
            Stamp::of(path)? == stamp,
            "{} is being written; run again when it is whole",
            path.display()
        );
        if settled {
            self.vouch(path, stamp, hash)?;
        }
        Ok((hash, stamp))
    }

    pub(super) fn vouch(&self, path: &Path, stamp: Stamp, hash: Hash) -> Result<()> {
        // A memo only saves time, so a cache that cannot be written can still be read.
        let _ = self.remember("stamps", Self::memo_name(path)?, &Memo { stamp, hash });
        Ok(())
    }

    pub(super) fn forget_stamp(&self, path: &Path) {
        let _ = Self::memo_name(path).map(|name| self.forget("stamps", name));
    }

    fn memo_name(path: &Path) -> Result<Hash> {
        Ok(Hash::of_parts([std::path::absolute(path)?.as_os_str().as_encoded_bytes()]))
    }
}
