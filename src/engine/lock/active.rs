//! A lock file while a command is using it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::format::{LockFile, LockedStage};
use crate::store::remote::RemoteAddress;
use crate::store::{Hash, OutputHashes};

/// What a cache remembers of a run with `--locked`, so that later commands work without the flag.
#[derive(Default, Serialize, Deserialize)]
pub struct LockedRunSettings {
    /// The remote that the run used.
    pub remote: Option<RemoteAddress>,
    /// The hashes of the lock's local files that this machine did not have. The lock stands in only
    /// for these, so that no other file can go missing unnoticed.
    pub lacked: Vec<Hash>,
}

/// A lock file that a command is using, either because of `--locked` or because the cache adopted it.
pub struct ActiveLock {
    pub file: LockFile,
    pub path: PathBuf,
    pub adoption: LockedRunSettings,
    is_binding: bool,
    /// The position in the lock file of the stage that has each key.
    position_by_key: HashMap<Hash, usize>,
}

impl ActiveLock {
    pub fn new(
        file: LockFile,
        path: PathBuf,
        is_binding: bool,
        adoption: LockedRunSettings,
    ) -> Self {
        let position_by_key = file
            .stages
            .values()
            .enumerate()
            .filter_map(|(position, stage)| Some((stage.key?, position)))
            .collect();
        Self { file, path, adoption, is_binding, position_by_key }
    }

    /// Returns whether `--locked` was given, so that every source must match the lock. Otherwise
    /// the lock only stands in for sources that are not on this machine.
    pub fn is_binding(&self) -> bool {
        self.is_binding
    }

    /// Returns whether the lock can say what a stage's sources are, so that they need not be here.
    /// `location` is the stage's `RegisteredOperator::location_hash`.
    pub fn has_sources(&self, stage: &str, location: Hash) -> bool {
        let Some(stage) = self.file.stages.get(stage) else { return false };
        let stands_in = stage.sources.iter().any(|source| self.may_stand_in(source.hash));
        let has_local_files = stage.sources.iter().any(|source| source.origin.is_local());
        stage.location == Some(location) && (stands_in || !has_local_files)
    }

    /// Returns whether the lock may stand in for the local file with this hash, if it is missing.
    pub fn may_stand_in(&self, file: Hash) -> bool {
        self.is_binding || self.adoption.lacked.contains(&file)
    }

    /// Returns where a file that the lock names by a relative path would be on this machine.
    pub fn local_path(&self, file: &Path) -> PathBuf {
        self.path.with_file_name("").join(file)
    }

    /// Returns the outputs that a result with this key should have, if the lock is binding.
    pub(in crate::engine) fn required_outputs(&self, key: Hash) -> Option<&OutputHashes> {
        self.stage_with_key(key).filter(|_| self.is_binding).map(|stage| &stage.outputs)
    }

    pub(super) fn stage_with_key(&self, key: Hash) -> Option<&LockedStage> {
        Some(&self.file.stages[*self.position_by_key.get(&key)?])
    }
}
