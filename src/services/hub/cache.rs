//! Reads and writes the Hub's cache on disk, in the layout that the Python tools use.
//!
//! ```text
//! models--OWNER--NAME/
//!     refs/REVISION            the commit that a branch or tag points to
//!     blobs/BLOB               a file's bytes
//!     snapshots/COMMIT/FILE    a relative symlink to the file's blob
//! ```

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{HubRepo, HubSnapshot, environment};

impl HubRepo {
    /// Lists the files of `revision` that the cache holds, for use when the Hub cannot be reached.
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
            Some((file.to_owned(), blob.file_name()?.to_str()?.to_owned()))
        };
        let links = glob::glob(&pattern).ok()?.flatten();
        let files: BTreeMap<_, _> = links.filter_map(file_and_blob).collect();
        (!files.is_empty()).then(|| HubSnapshot { repo: self.clone(), commit, files })
    }

    /// Records that `revision` points to `commit`, unless the cache already has a ref for it.
    pub(super) fn save_ref(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.cache_folder()?.join("refs").join(checked_path(revision)?);
        if !path.exists() {
            fs_err::create_dir_all(path.parent().unwrap_or(&path))?;
            fs_err::write(path, commit)?;
        }
        Ok(())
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
    pub(super) fn blob_name(&self, file: &str) -> Result<&str> {
        let blob = self.files.get(file);
        checked_path(blob.with_context(|| format!("`{}` has no file {file}", self.repo.id))?)
    }

    /// Points the snapshot's `file` at `blob`, atomically replacing any earlier link.
    pub(super) fn link_to_blob(&self, file: &str, blob: &str) -> Result<()> {
        let link = self.local_path(file)?;
        let folder = link.parent().unwrap_or(&link);
        fs_err::create_dir_all(folder)?;
        let up_to_repo = "../".repeat(1 + file.split('/').count());
        let target = Path::new(&up_to_repo).join("blobs").join(blob);
        let temporary_link = tempfile::Builder::new()
            .make_in(folder, |path| std::os::unix::fs::symlink(&target, path))?;
        Ok(temporary_link.persist(&link).map_err(|error| error.error)?)
    }
}

/// Fails if `name`, which comes from a server or a pipeline, would lead out of the folder that it is
/// joined to.
fn checked_path(name: &str) -> Result<&str> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside && !name.is_empty(), "`{name}` is not a path inside a repository");
    Ok(name)
}
