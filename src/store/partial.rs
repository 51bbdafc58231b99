//! What an unfinished stage has done so far. It lies under the stage's key, and each part is sealed
//! with that key and its own bytes, so neither another stage's work nor a torn write is ever used.

use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::gc::entries;
use super::{FORMAT, Hash, Store};

const CHECKPOINT: &str = "checkpoint-";
const SEAL_DIGITS: usize = 16;

/// Only the holder of the key's `Claim` may write it.
pub struct Partial {
    key: Hash,
    folder: PathBuf,
}

/// A file that finished pieces of work are added to, a line for each.
pub struct Ledger {
    seed: String,
    path: PathBuf,
    file: Option<fs_err::File>,
}

impl Store {
    pub fn partial(&self, key: Hash) -> Partial {
        Partial { key, folder: self.root.join(FORMAT).join("partial").join(key.to_string()) }
    }

    pub fn partials(&self) -> impl Iterator<Item = Partial> {
        let names = entries(&self.root.join(FORMAT).join("partial"));
        names.filter_map(|folder| {
            Some(self.partial(folder.file_name()?.to_str()?.to_owned().try_into().ok()?))
        })
    }
}

impl Partial {
    pub fn key(&self) -> Hash {
        self.key
    }

    pub fn files(&self) -> impl Iterator<Item = std::fs::Metadata> {
        entries(&self.folder).filter_map(|file| file.metadata().ok())
    }

    pub fn remove(&self) {
        // What stays behind is harmless, and `cache gc` takes it.
        let _ = std::fs::remove_dir_all(&self.folder);
    }

    pub fn checkpoint(&self) -> Option<PathBuf> {
        self.checkpoints().find(|path| self.sealed_name(path).is_ok_and(|sealed| sealed == *path))
    }

    /// Moves `file` in, and then removes the earlier checkpoint.
    pub fn put_checkpoint(&self, file: &Path) -> Result<()> {
        let sealed = self.sealed_name(file)?;
        fs_err::File::open(file)?.sync_all()?;
        fs_err::create_dir_all(&self.folder)?;
        fs_err::rename(file, &sealed)?;
        fs_err::File::open(&self.folder)?.sync_all()?;
        Ok(self.checkpoints().filter(|path| *path != sealed).try_for_each(fs_err::remove_file)?)
    }

    fn checkpoints(&self) -> impl Iterator<Item = PathBuf> {
        entries(&self.folder).filter(|path| {
            path.file_name().unwrap_or_default().to_string_lossy().starts_with(CHECKPOINT)
        })
    }

    fn sealed_name(&self, file: &Path) -> Result<PathBuf> {
        let seal = Hash::of_parts([self.key, Hash::of_file(file)?].map(String::from));
        Ok(self.folder.join(format!("{CHECKPOINT}{seal}")))
    }

    pub fn ledger(&self, number: usize) -> Ledger {
        Ledger {
            seed: format!("{} {number}", self.key),
            path: self.folder.join(format!("rows-{number}")),
            file: None,
        }
    }
}

impl Ledger {
    pub fn read<T: DeserializeOwned>(&self) -> impl Iterator<Item = (usize, T)> {
        let lines = std::fs::File::open(&self.path)
            .into_iter()
            .flat_map(|file| BufReader::new(file).split(b'\n'));
        lines.map_while(Result::ok).filter_map(|line| {
            let (seal, json) = line.split_at_checked(SEAL_DIGITS)?;
            (seal == self.seal(json).as_bytes()).then(|| serde_json::from_slice(json).ok())?
        })
    }

    pub fn add(&mut self, index: usize, piece: &impl Serialize) -> Result<()> {
        let json = serde_json::to_string(&(index, piece))?;
        // The break comes first, to end any line that a kill cut short.
        let line = format!("\n{}{json}", self.seal(json.as_bytes()));
        let file = match &mut self.file {
            Some(file) => file,
            none => {
                fs_err::create_dir_all(self.path.with_file_name(""))?;
                none.insert(fs_err::OpenOptions::new().create(true).append(true).open(&self.path)?)
            }
        };
        Ok(file.write_all(line.as_bytes())?)
    }

    fn seal(&self, json: &[u8]) -> String {
        Hash::of_parts([self.seed.as_bytes(), json]).to_string()[..SEAL_DIGITS].to_owned()
    }
}
