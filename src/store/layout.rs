//! Defines where things are stored. The local cache and remotes share this layout.
//!
//! ```text
//! v1/records/ab/cdef…   the record of a result, by cache key (Bazel's action cache)
//! v1/blobs/ab/cdef…     a read-only file, by the hash of its content (Bazel's CAS)
//! v1/variants/ab/cdef…  on remotes only: a record, by cache key and output hashes
//! v1/stamps/ab/cdef…    the last known hash of a file, by its path
//! v1/locks/ab/cdef…     the lock file of a cache key
//! v1/scratch/KEY/       the working folder of a running stage
//! v1/partial/KEY/       the checkpoints and finished rows of an unfinished stage
//! v1/views/HASH/        symlinks with readable names to the blobs of a result
//! v1/runs/N.jsonl       the record of a run
//! v1/logs/ID.log        the log of a Slurm job
//! v1/in-use             the lock file of the whole store
//! latest/PIPELINE/STAGE a symlink to the view of the stage's last result
//! ```
//!
//! A folder that is sharded by the first two digits of a hash is called a namespace. Higher layers
//! add namespaces of their own through `Store::put_json`.

use std::path::{Component, Path, PathBuf};

use anyhow::{Result, ensure};

use super::Hash;

/// The folder inside the cache that holds this version of the stored format.
pub const FORMAT_FOLDER: &str = "v1";

pub const RECORDS: &str = "records";
pub const BLOBS: &str = "blobs";
pub const VARIANTS: &str = "variants";
pub const STAMPS: &str = "stamps";
pub const LOCKS: &str = "locks";
pub const SCRATCH: &str = "scratch";
pub const PARTIAL: &str = "partial";
pub const VIEWS: &str = "views";
pub const RUNS: &str = "runs";
pub const LATEST: &str = "latest";

/// Returns the path of an object, relative to the root of a cache or of a remote.
pub fn object_name(namespace: &str, hash: Hash) -> String {
    let hex = hash.to_string();
    format!("{FORMAT_FOLDER}/{namespace}/{}/{}", &hex[..2], &hex[2..])
}

/// Returns the hashes in one shard of a namespace. The shard's name is their first two digits.
pub fn hashes_in_shard(shard: &Path) -> impl Iterator<Item = Hash> + use<> {
    list_folder(shard).filter_map(|path| {
        let first_digits = path.parent()?.file_name().unwrap_or_default().to_string_lossy();
        let other_digits = path.file_name().unwrap_or_default().to_string_lossy();
        Hash::try_from(format!("{first_digits}{other_digits}")).ok()
    })
}

/// Returns the paths in a folder. A folder that is missing or unreadable counts as empty.
pub fn list_folder(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    std::fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Returns `name` if it is a single path component, which cannot lead out of a folder.
pub fn check_file_name(name: &str) -> Result<&str> {
    let components: Vec<Component> = Path::new(name).components().collect();
    ensure!(matches!(components[..], [Component::Normal(_)]), "`{name}` is not a plain file name");
    Ok(name)
}
