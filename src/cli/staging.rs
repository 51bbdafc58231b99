//! Collects the files of an export in a hidden folder, so that they appear together or not at all.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::Result;
use tempfile::TempDir;

use super::command_error::EXIT_INTERRUPTED;
use crate::platform::StopSignals;

/// A folder inside the destination. It is removed after a failure or a signal too.
pub struct StagingFolder {
    folder: TempDir,
    destination: PathBuf,
    /// This is held while files are moved, so that a signal cannot stop that half way.
    moving: Arc<Mutex<()>>,
}

impl StagingFolder {
    pub fn inside(destination: &Path) -> Result<Self> {
        let mut signals = StopSignals::listen()?;
        fs_err::create_dir_all(destination)?;
        let folder = tempfile::Builder::new().prefix(".export").tempdir_in(destination)?;
        let moving = Arc::new(Mutex::new(()));
        let (path, lock) = (folder.path().to_owned(), moving.clone());
        std::thread::spawn(move || {
            signals.wait();
            let _not_moving = lock.lock();
            // The export may add a file while the folder is being emptied.
            let _ = std::fs::remove_dir_all(&path).or_else(|_| std::fs::remove_dir_all(&path));
            std::process::exit(EXIT_INTERRUPTED.into())
        });
        Ok(Self { folder, destination: destination.to_owned(), moving })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }

    /// Moves the files to the destination, and removes the `outdated` files there.
    pub fn commit(self, outdated: &[OsString]) -> Result<()> {
        let names = file_names(self.path())?;
        for name in &names {
            crate::platform::sync(&self.path().join(name))?;
        }
        let _moving = self.moving.lock().unwrap_or_else(PoisonError::into_inner);
        for name in outdated {
            fs_err::remove_file(self.destination.join(name))?;
        }
        for name in &names {
            fs_err::rename(self.path().join(name), self.destination.join(name))?;
        }
        Ok(())
    }
}

/// Returns the names in `folder`, in order.
pub fn file_names(folder: &Path) -> Result<Vec<OsString>> {
    let entries = fs_err::read_dir(folder.join("."))?;
    let mut names: Vec<OsString> =
        entries.map(|entry| Ok(entry?.file_name())).collect::<Result<_>>()?;
    names.sort();
    Ok(names)
}
