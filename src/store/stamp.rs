//! Memoizes the hashes of files, so that a file is read again only if its metadata has changed.

use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::layout::STAMPS;
use super::{Hash, Store};
use crate::platform::{FileIdentity, file_identity};

/// The metadata that changes when a file is written. It is a stored format.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct FileStamp {
    size: u64,
    /// The mtime, as seconds and nanoseconds.
    modified: (i64, i64),
    /// The ctime, as seconds and nanoseconds. Unlike the mtime, a program cannot set it back.
    changed: (i64, i64),
    inode: u64,
}

/// The hash that a file had when it had this stamp. It is a stored format.
#[derive(Serialize, Deserialize)]
struct HashMemo {
    stamp: FileStamp,
    hash: Hash,
}

impl FileStamp {
    pub fn of(path: &Path) -> Result<Self> {
        let metadata = fs_err::metadata(path)?;
        ensure!(metadata.is_file(), "{} is not a file", path.display());
        let FileIdentity { modified, changed, inode } = file_identity(&metadata);
        Ok(Self { size: metadata.len(), modified, changed, inode })
    }

    /// Waits until any further write would change the stamp. The file system's clock moves in
    /// ticks, so a second write within the same tick could otherwise go unnoticed.
    ///
    /// Returns false at once if the ctime is in the future, as when a file server's clock is ahead.
    fn wait_for_next_tick(self) -> bool {
        let (seconds, nanoseconds) = self.changed;
        // Zero nanoseconds suggests a file system whose timestamps are one or two seconds apart.
        let tick = Duration::from_millis(if nanoseconds == 0 { 2000 } else { 20 });
        let ctime = UNIX_EPOCH + Duration::new(seconds.max(0) as u64, nanoseconds as u32);
        let wait = (ctime + tick).duration_since(SystemTime::now()).unwrap_or_default();
        if wait > tick {
            return false;
        }
        std::thread::sleep(wait);
        true
    }
}

impl Store {
    /// Returns the hash of a file, and the stamp that the file had with that content.
    pub fn hash_file(&self, path: &Path) -> Result<(Hash, FileStamp)> {
        let stamp = FileStamp::of(path)?;
        let memo: Option<HashMemo> = self.get_json(STAMPS, memo_name(path)?);
        if let Some(memo) = memo.filter(|memo| memo.stamp == stamp) {
            return Ok((memo.hash, stamp));
        }
        let is_stamp_reliable = stamp.wait_for_next_tick();
        let hash = Hash::of_file(path)?;
        ensure!(
            FileStamp::of(path)? == stamp,
            "{} is being written; run again when it is complete",
            path.display()
        );
        if is_stamp_reliable {
            self.memoize_hash(path, stamp, hash)?;
        }
        Ok((hash, stamp))
    }

    pub(super) fn memoize_hash(&self, path: &Path, stamp: FileStamp, hash: Hash) -> Result<()> {
        // A memo only saves time. Ignoring a failure to write it keeps a read-only cache usable.
        let _ = self.put_json(STAMPS, memo_name(path)?, &HashMemo { stamp, hash });
        Ok(())
    }

    /// Removes a file's memo, so that the file is read again when its hash is next needed.
    pub(super) fn forget_hash(&self, path: &Path) {
        if let Ok(name) = memo_name(path) {
            self.remove_json(STAMPS, name);
        }
    }
}

fn memo_name(path: &Path) -> Result<Hash> {
    Ok(Hash::of_parts([std::path::absolute(path)?.as_os_str().as_encoded_bytes()]))
}
