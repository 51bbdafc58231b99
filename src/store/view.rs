//! Gives results readable paths, as Bazel's `bazel-bin` symlinks do.
//!
//! A view is a folder of symlinks to a result's blobs, named after its outputs and files.
//! `latest/PIPELINE/STAGE` is a symlink to the view of the stage's last result.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::layout::{LATEST, VIEWS, check_file_name};
use super::{Hash, StageRecord, Store, StoredFile, create_parent};

impl Store {
    /// Returns the path of an output in its view: a file if it has just one, and otherwise a folder.
    pub fn output_path(&self, record: &StageRecord, output: &str) -> PathBuf {
        self.view_folder(record).join(output_file_name(record, output))
    }

    /// Creates the view of `record`, and points `latest/PIPELINE/STAGE` at it.
    ///
    /// `locate_external` finds a file that is kept outside the store. One that it does not find gets
    /// no link.
    pub fn link_latest(
        &self,
        pipeline: &str,
        stage: &str,
        record: &StageRecord,
        locate_external: impl Fn(Hash) -> Option<PathBuf>,
    ) -> Result<()> {
        for (output, artifact) in &record.outputs {
            let view = self.output_path(record, output);
            for (name, &StoredFile { hash, external }) in &artifact.files {
                let link = if artifact.files.len() == 1 { view.clone() } else { view.join(name) };
                if !external {
                    set_relative_symlink(&link, &self.blob_path(hash))?;
                } else if let Some(target) = locate_external(hash) {
                    set_symlink(&link, &target)?;
                }
            }
        }
        let latest = self.create_gitignored(LATEST)?;
        let link = latest.join(check_file_name(pipeline)?).join(check_file_name(stage)?);
        set_relative_symlink(&link, &self.view_folder(record))
    }

    /// Returns the folder of a result's view. It is named by content and not by cache key, so a
    /// rerun that gives different bytes gets a different view.
    pub(super) fn view_folder(&self, record: &StageRecord) -> PathBuf {
        let outputs = record.outputs.iter();
        let parts =
            outputs.flat_map(|(name, artifact)| [name.clone(), artifact.hash().to_string()]);
        self.folder(VIEWS).join(&Hash::of_parts(parts).to_string()[..32])
    }
}

/// Returns an output's name in its view. An output with just one file gets that file's extension.
fn output_file_name(record: &StageRecord, output: &str) -> PathBuf {
    let artifact = record.outputs.get(output).filter(|artifact| artifact.files.len() == 1);
    let only_file = artifact.and_then(|artifact| artifact.files.keys().next());
    let extension = only_file.and_then(|name| Path::new(name).extension());
    Path::new(output).with_extension(extension.unwrap_or_default())
}

/// Points `link` at `target` by a relative path, which survives moving or copying the cache.
fn set_relative_symlink(link: &Path, target: &Path) -> Result<()> {
    let relative = link.parent().and_then(|folder| pathdiff::diff_paths(target, folder));
    let relative = relative.with_context(|| format!("{} cannot be linked to", target.display()))?;
    set_symlink(link, &relative)
}

/// Creates or atomically replaces a symlink. It never replaces a real file or folder.
fn set_symlink(link: &Path, target: &Path) -> Result<()> {
    if std::fs::read_link(link).is_ok_and(|current| current == target) {
        return Ok(());
    }
    ensure!(
        link.is_symlink() || !link.exists(),
        "{} is not tunegraph's link, so it is left as it is",
        link.display()
    );
    let temporary = tempfile::Builder::new()
        .make_in(create_parent(link)?, |path| crate::platform::link(target, path))?;
    Ok(temporary.persist(link).map_err(|error| error.error)?)
}
