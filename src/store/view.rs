//! Names for people: folders of links to a result's blobs, and `latest/PIPELINE/STAGE` to those.

use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::{FORMAT, Hash, Record, Store, StoredFile};

impl Store {
    /// Where an output can be opened: its one file, or a folder of its files.
    pub fn view(&self, record: &Record, output: &str) -> PathBuf {
        self.root.join(FORMAT).join("views").join(view_name(record)).join(entry(record, output))
    }

    /// Makes the views of `record`, and points the stage's name at them. `outside` finds external files.
    pub fn name(
        &self,
        pipeline: &str,
        stage: &str,
        record: &Record,
        outside: impl Fn(Hash) -> Option<PathBuf>,
    ) -> Result<()> {
        for (output, artifact) in &record.outputs {
            let view = self.view(record, output);
            for (name, &StoredFile { hash, external }) in &artifact.files {
                let link = if artifact.files.len() == 1 { view.clone() } else { view.join(name) };
                let target = if external {
                    outside(hash)
                } else {
                    Some(Self::relative(&link, &self.blob(hash))?)
                };
                target.map_or(Ok(()), |target| self.link(&link, &target))?;
            }
        }
        let latest = self.create_ignored("latest")?.join(plain(pipeline)?).join(plain(stage)?);
        let views = self.root.join(FORMAT).join("views").join(view_name(record));
        self.link(&latest, &Self::relative(&latest, &views)?)
    }

    /// Relative links survive moving or copying the cache.
    fn relative(link: &Path, target: &Path) -> Result<PathBuf> {
        let relative = link.parent().and_then(|folder| pathdiff::diff_paths(target, folder));
        relative.with_context(|| format!("{} cannot be linked to", target.display()))
    }

    fn link(&self, link: &Path, target: &Path) -> Result<()> {
        if std::fs::read_link(link).is_ok_and(|current| current == target) {
            return Ok(());
        }
        ensure!(
            link.is_symlink() || !link.exists(),
            "{} is not tunegraph's link, so it is left as it is",
            link.display()
        );
        let made = tempfile::Builder::new()
            .make_in(self.create_parent(link)?, |path| std::os::unix::fs::symlink(target, path))?;
        Ok(made.persist(link).map_err(|error| error.error)?)
    }
}

/// By content, not by key: a rerun that gives other bytes gets other views.
pub(super) fn view_name(record: &Record) -> String {
    let parts = record
        .outputs
        .iter()
        .flat_map(|(name, artifact)| [name.clone(), artifact.hash().to_string()]);
    Hash::of_parts(parts).to_string()[..32].to_owned()
}

fn entry(record: &Record, output: &str) -> PathBuf {
    let files =
        record.outputs.get(output).map(|artifact| &artifact.files).filter(|files| files.len() == 1);
    let extension = files.and_then(|files| Path::new(files.keys().next()?).extension());
    Path::new(output).with_extension(extension.unwrap_or_default())
}

pub(super) fn plain(name: &str) -> Result<&str> {
    let parts: Vec<Component> = Path::new(name).components().collect();
    ensure!(matches!(parts[..], [Component::Normal(_)]), "`{name}` is not a plain file name");
    Ok(name)
}
