//! Reads and writes the Hub's cache on disk, in the layout that the Python tools use.
//!
//! ```text
//! models--OWNER--NAME/
//!     refs/REVISION            the commit that a branch or tag points to
//!     blobs/BLOB               a file's bytes
//!     snapshots/COMMIT/FILE    a relative symlink to the file's blob
//! .locks/models--OWNER--NAME/BLOB.lock    held by whoever downloads that blob
//! ```

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::path::{Component, Path, PathBuf};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use regex::Regex;

use super::api::invented_blob_name;
use super::{HubRepo, HubSnapshot, environment};
use crate::platform::{self, file_identity};

/// The hub writes each digit of a hash as this, for a user who may not read the file.
const MASK: &str = "*";

pub(super) fn is_masked(blob: &str) -> bool {
    blob.starts_with(MASK)
}

impl HubRepo {
    /// Lists the files of `revision` that the cache holds, for use when the Hub cannot be reached.
    /// The other shards of those files are listed too, so that a part is not taken for the whole.
    pub fn cached_snapshot(&self, revision: &str) -> Option<HubSnapshot> {
        let folder = self.cache_folder().ok()?;
        let ref_path = folder.join("refs").join(checked_path(revision).ok()?);
        let commit = match std::fs::read_to_string(ref_path) {
            Ok(commit) => commit.trim().to_owned(),
            // A revision with no ref may itself be a commit.
            Err(_) => revision.to_owned(),
        };
        let root = folder.join("snapshots").join(checked_path(&commit).ok()?);
        let pattern = format!("{}/**/*", glob::Pattern::escape(root.to_str()?));
        let file_and_blob = |link: PathBuf| {
            let blob = std::fs::canonicalize(&link).ok().filter(|blob| blob.is_file())?;
            let file = link.strip_prefix(&root).ok()?.to_str()?;
            let blob = blob.file_name()?.to_str().filter(|blob| !is_masked(blob))?;
            Some((file.to_owned(), blob.to_owned()))
        };
        let links = glob::glob(&pattern).ok()?.flatten();
        let mut files: BTreeMap<_, _> = links.filter_map(file_and_blob).collect();
        for shard in missing_shards(files.keys()) {
            files.insert(shard.clone(), invented_blob_name(&commit, &shard));
        }
        (!files.is_empty()).then(|| HubSnapshot { repo: self.clone(), commit, files })
    }

    /// Records that `revision` points to `commit`, unless the cache already has a ref for it.
    pub(super) fn save_ref(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.cache_folder()?.join("refs").join(checked_path(revision)?);
        if !path.exists() {
            fs_err::create_dir_all(path.parent().unwrap_or(&path))?;
            crate::atomic_file::write(&path, commit)?;
        }
        Ok(())
    }

    /// Removes the blob whose name is masked, and the links to it. Earlier releases stored every large
    /// file of a gated repository under that one name.
    pub fn remove_masked_blob(&self) -> Result<()> {
        let blob = self.blob_path(&MASK.repeat(64))?;
        if !blob.exists() {
            return Ok(());
        }
        let snapshots = self.cache_folder()?.join("snapshots");
        for link in
            glob::glob(&format!("{}/**/*", glob::Pattern::escape(&snapshots.to_string_lossy())))?
        {
            let link = link?;
            if link.read_link().is_ok_and(|target| target.file_name() == blob.file_name()) {
                fs_err::remove_file(link)?;
            }
        }
        Ok(fs_err::remove_file(blob)?)
    }

    /// Takes the lock that huggingface_hub takes to download `blob`. Calls `on_wait` if it must block.
    pub(super) fn lock_blob(&self, blob: &str, on_wait: impl Fn()) -> Result<File> {
        let repo_folder = self.cache_folder()?;
        let folder =
            repo_folder.with_file_name(".locks").join(repo_folder.file_name().unwrap_or_default());
        fs_err::create_dir_all(&folder)?;
        let path = folder.join(format!("{blob}.lock"));
        loop {
            let file =
                fs_err::OpenOptions::new().create(true).append(true).open(&path)?.into_file();
            if file.try_lock().is_err() {
                on_wait();
                file.lock()?;
            }
            // Python may delete the file as it unlocks it, and a lock on a deleted file keeps nobody out.
            let inode = file_identity(&file.metadata()?).inode;
            if path.metadata().is_ok_and(|current| file_identity(&current).inode == inode) {
                return Ok(file);
            }
        }
    }

    pub(super) fn blob_path(&self, blob: &str) -> Result<PathBuf> {
        Ok(self.cache_folder()?.join("blobs").join(blob))
    }

    fn cache_folder(&self) -> Result<PathBuf> {
        let root = environment::cache_root().context("there is no home folder; set HF_HOME")?;
        let name = format!("{}--{}", self.repo_type(), self.id.replace('/', "--"));
        Ok(std::path::absolute(root)?.join(name))
    }
}

impl HubSnapshot {
    /// Returns where `file` is once it has been downloaded.
    pub fn local_path(&self, file: &str) -> Result<PathBuf> {
        let snapshots = self.repo.cache_folder()?.join("snapshots");
        Ok(snapshots.join(checked_path(&self.commit)?).join(checked_path(file)?))
    }

    /// Returns the name of the blob that holds `file`, which is safe to use as a path.
    pub(super) fn blob_name(&self, file: &str) -> Result<String> {
        let blob = self
            .files
            .get(file)
            .with_context(|| format!("`{}` has no file {file}", self.repo.id))?;
        // An earlier release may have stored a masked name.
        Ok(if is_masked(blob) {
            invented_blob_name(&self.commit, file)
        } else {
            checked_path(blob)?.to_owned()
        })
    }

    /// Points the snapshot's `file` at `blob`, atomically replacing any earlier link.
    pub(super) fn link_to_blob(&self, file: &str, blob: &str) -> Result<()> {
        let link = self.local_path(file)?;
        let folder = link.parent().unwrap_or(&link);
        fs_err::create_dir_all(folder)?;
        let up_to_repo = "../".repeat(1 + file.split('/').count());
        let target = Path::new(&up_to_repo).join("blobs").join(blob);
        let temporary_link =
            tempfile::Builder::new().make_in(folder, |path| platform::link(&target, path))?;
        Ok(temporary_link.persist(&link).map_err(|error| error.error)?)
    }
}

/// Names the shards that are not among `files`, for names such as `train-00000-of-00003.parquet`.
fn missing_shards<'a>(files: impl Iterator<Item = &'a String>) -> Vec<String> {
    static SHARD: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^(.*-)([0-9]{5})-of-([0-9]{5})(.*)$").expect("the pattern is valid")
    });
    let mut by_series: BTreeMap<(&str, &str), (&str, BTreeSet<usize>)> = BTreeMap::new();
    for captures in files.filter_map(|file| SHARD.captures(file)) {
        let (_, [prefix, number, total, suffix]) = captures.extract();
        by_series
            .entry((prefix, total))
            .or_insert((suffix, BTreeSet::new()))
            .1
            .extend(number.parse::<usize>());
    }
    let mut missing = vec![];
    for ((prefix, total), (suffix, present)) in by_series {
        let count: usize = total.parse().unwrap_or_default();
        // Data sets count their shards from 0, and models from 1.
        let first = usize::from(present.contains(&count) || suffix.ends_with(".safetensors"));
        let absent = (first..first + count).filter(|number| !present.contains(number));
        missing.extend(absent.map(|number| format!("{prefix}{number:05}-of-{total}{suffix}")));
    }
    missing
}

/// Fails if `name`, which comes from a server or a pipeline, would lead out of the folder that it is
/// joined to.
fn checked_path(name: &str) -> Result<&str> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside && !name.is_empty(), "`{name}` is not a path inside a repository");
    Ok(name)
}
