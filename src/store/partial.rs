//! Stores the checkpoints and finished rows of an unfinished stage, so that it can resume.
//!
//! They are stored under the stage's cache key. Each has a checksum of that key and of its own
//! bytes, so neither another stage's work nor a torn write is ever used.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layout::{PARTIAL, list_folder};
use super::{Hash, Store};

const CHECKPOINT_PREFIX: &str = "checkpoint-";
/// This empty file marks the work of a forced run.
const FORCED_MARKER: &str = "forced";
/// The number of hexadecimal digits of the checksum at the start of each line of a `RowLog`.
const CHECKSUM_DIGITS: usize = 16;

/// The saved progress of the stage with one cache key. Only the holder of the `KeyLock` may write it.
pub struct SavedProgress {
    key: Hash,
    folder: PathBuf,
}

/// An append-only file of finished rows. Each line is a checksum followed by `[index, row]` as JSON.
pub struct RowLog {
    /// The cache key and the log's number, which are part of every checksum.
    salt: String,
    path: PathBuf,
    /// The file is opened by the first append.
    file: Option<fs_err::File>,
}

impl Store {
    /// Returns the partial work of `key`, which may be empty. Nothing is created on disk.
    pub fn partial_work(&self, key: Hash) -> SavedProgress {
        SavedProgress { key, folder: self.folder(PARTIAL).join(key.to_string()) }
    }

    /// Returns the partial work of every key that has some.
    pub fn all_partial_work(&self) -> impl Iterator<Item = SavedProgress> {
        list_folder(&self.folder(PARTIAL)).filter_map(|folder| {
            let key = Hash::try_from(folder.file_name()?.to_str()?.to_owned()).ok()?;
            Some(self.partial_work(key))
        })
    }
}

impl SavedProgress {
    pub fn key(&self) -> Hash {
        self.key
    }

    pub fn files(&self) -> impl Iterator<Item = std::fs::Metadata> {
        list_folder(&self.folder).filter_map(|file| file.metadata().ok())
    }

    /// Returns whether a run would find work to go on from.
    pub fn can_resume(&self, is_forced: bool) -> bool {
        self.files().any(|file| file.len() > 0) && (!is_forced || self.is_from_forced_run())
    }

    /// Discards the work, unless a forced run left it. A forced run that is stopped can thus go on.
    pub fn begin_forced_run(&self) -> Result<()> {
        if !self.is_from_forced_run() {
            self.remove();
            fs_err::create_dir_all(&self.folder)?;
            fs_err::write(self.folder.join(FORCED_MARKER), "")?;
        }
        Ok(())
    }

    fn is_from_forced_run(&self) -> bool {
        self.folder.join(FORCED_MARKER).exists()
    }

    pub fn remove(&self) {
        // Anything that stays behind is harmless, and `cache gc` removes it.
        let _ = std::fs::remove_dir_all(&self.folder);
    }

    /// Returns a checkpoint whose content matches the checksum in its name, if there is one.
    pub fn checkpoint(&self) -> Option<PathBuf> {
        self.checkpoint_files()
            .find(|path| self.checkpoint_path_for(path).is_ok_and(|expected| expected == *path))
    }

    /// Moves `file` in as the new checkpoint, and only then removes the earlier one.
    pub fn put_checkpoint(&self, file: &Path) -> Result<()> {
        let checkpoint = self.checkpoint_path_for(file)?;
        crate::platform::sync(file)?;
        fs_err::create_dir_all(&self.folder)?;
        fs_err::rename(file, &checkpoint)?;
        crate::platform::sync(&self.folder)?;
        for earlier in self.checkpoint_files().filter(|path| *path != checkpoint) {
            fs_err::remove_file(earlier)?;
        }
        Ok(())
    }

    fn checkpoint_files(&self) -> impl Iterator<Item = PathBuf> {
        list_folder(&self.folder).filter(|path| {
            path.file_name().unwrap_or_default().to_string_lossy().starts_with(CHECKPOINT_PREFIX)
        })
    }

    /// Returns the path that a checkpoint with the content of `file` must have.
    fn checkpoint_path_for(&self, file: &Path) -> Result<PathBuf> {
        let checksum = Hash::of_parts([self.key, Hash::of_file(file)?].map(String::from));
        Ok(self.folder.join(format!("{CHECKPOINT_PREFIX}{checksum}")))
    }

    /// Returns one of the stage's row logs, which `number` tells apart.
    pub fn row_log(&self, number: usize) -> RowLog {
        RowLog {
            salt: format!("{} {number}", self.key),
            path: self.folder.join(format!("rows-{number}")),
            file: None,
        }
    }
}

impl RowLog {
    /// Returns each intact row with its index. A damaged line is skipped.
    pub fn read<T: DeserializeOwned>(&self) -> impl Iterator<Item = (usize, T)> {
        let file = std::fs::File::open(&self.path);
        let lines = file.into_iter().flat_map(|file| BufReader::new(file).split(b'\n'));
        lines.map_while(Result::ok).filter_map(|line| {
            let (checksum, json) = line.split_at_checked(CHECKSUM_DIGITS)?;
            if checksum != self.checksum(json).as_bytes() {
                return None;
            }
            serde_json::from_slice(json).ok()
        })
    }

    pub fn append(&mut self, index: usize, row: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(&(index, row))?;
        // The newline comes first, to end any line that a killed process left unfinished.
        let line = format!("\n{}{json}", self.checksum(json.as_bytes()));
        let file = match &mut self.file {
            Some(file) => file,
            unopened => {
                fs_err::create_dir_all(self.path.with_file_name(""))?;
                let file = fs_err::OpenOptions::new().create(true).append(true).open(&self.path)?;
                unopened.insert(file)
            }
        };
        Ok(file.write_all(line.as_bytes())?)
    }

    fn checksum(&self, json: &[u8]) -> String {
        Hash::of_parts([self.salt.as_bytes(), json]).to_string()[..CHECKSUM_DIGITS].to_owned()
    }
}
