//! Sources are the files that a stage reads from outside the pipeline: local files, URLs and files
//! on the hub. A source enters the key by the hash of its bytes, wherever it came from.

mod origin;
mod resolver;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

pub use self::origin::{Origin, PortableOrigin};
pub use self::resolver::{FetchPolicy, NotDownloaded, SourceResolver, resolve_path};
use crate::model::files::ModelLocation;
use crate::services::http;
use crate::store::{FileStamp, Hash};
use crate::text::quoted_few;

/// One file from outside the pipeline, with the hash of its bytes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    /// The file's role in the stage, such as `config.json`. This is part of the key, and its path is not.
    pub name: String,
    pub hash: Hash,
    pub(super) origin: Origin,
}

impl Source {
    /// Returns the path or URL by which messages name this file. It holds no secret.
    pub fn label(&self) -> String {
        match &self.origin {
            Origin::File(path, _) => path.display().to_string(),
            Origin::Url(url) => http::without_secrets(url),
            Origin::Hub(snapshot, file) => format!("{}/{file}", snapshot.repo.id),
            Origin::Absent(origin) => origin.to_string(),
        }
    }

    /// Returns where another program would find the model that this file is part of.
    pub fn model_location(&self) -> Option<ModelLocation> {
        match &self.origin {
            Origin::File(path, _) => {
                let folder = std::fs::canonicalize(path.parent()?).ok()?;
                Some(ModelLocation { name_or_path: folder.display().to_string(), commit: None })
            }
            Origin::Hub(snapshot, _) => Some(ModelLocation {
                name_or_path: snapshot.repo.id.clone(),
                commit: Some(snapshot.commit.clone()),
            }),
            Origin::Url(_) | Origin::Absent(_) => None,
        }
    }

    pub(super) fn is_local_file(&self) -> bool {
        matches!(self.origin, Origin::File(..))
    }

    pub(super) fn is_on_hub(&self) -> bool {
        matches!(self.origin, Origin::Hub(..))
    }

    /// Returns whether the file is known only from the lock file.
    pub(super) fn is_absent(&self) -> bool {
        matches!(self.origin, Origin::Absent(_))
    }

    /// Fails if a local file has changed since it was hashed.
    pub(super) fn verify_unchanged(&self) -> Result<()> {
        if let Origin::File(path, stamp) = &self.origin {
            ensure!(
                FileStamp::of(path)? == *stamp,
                "{} changed while the stage ran, so nothing was kept; run again",
                path.display()
            );
        }
        Ok(())
    }

    /// Returns the path of a file that is kept outside the store: a local one, or one in the hub's cache.
    pub(super) fn external_path(&self) -> Option<PathBuf> {
        match &self.origin {
            Origin::File(path, _) => std::path::absolute(path).ok(),
            Origin::Hub(snapshot, file) => snapshot.local_path(file).ok(),
            Origin::Url(_) | Origin::Absent(_) => None,
        }
    }
}

/// Returns a note that names the sources that are known only from the lock file, if there are any.
pub fn absent_sources_note(sources: &[Source]) -> Option<String> {
    let absent: Vec<String> =
        sources.iter().filter(|source| source.is_absent()).map(Source::label).collect();
    (!absent.is_empty())
        .then(|| format!("not found here, and taken to be as locked: {}", quoted_few(absent)))
}

/// The sources that this command has met so far, by hash. A stored result refers to the files of a
/// base model only by their hashes, and they are looked up here.
#[derive(Default)]
pub struct KnownSources(Mutex<HashMap<Hash, Source>>);

impl KnownSources {
    pub fn add(&self, sources: &[Source]) {
        let mut by_hash = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        by_hash.extend(sources.iter().map(|source| (source.hash, source.clone())));
    }

    pub fn get(&self, hash: Hash) -> Option<Source> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&hash).cloned()
    }
}
