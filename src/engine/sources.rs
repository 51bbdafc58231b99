//! Files from outside the pipeline. Each counts by its bytes, wherever it came from.
//!
//! A URL or a hub revision is pinned when it is first fetched, so later runs need no network.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::lock::Whence;
use super::{Observer, ProgressUpdate, RemoteCache, ResolvedStage};
use crate::pipeline::{Pipeline, Stage};
use crate::services::http;
use crate::services::hub::{self, Repo, Snapshot};
use crate::store::{Hash, Stamp, Store};
use crate::text::quoted_few;

const PINS: &str = "sources";

#[derive(Clone, Serialize, Deserialize)]
pub struct Source {
    /// Its part in the stage, such as `config.json`. This is in the key; its path is not.
    pub name: String,
    pub hash: Hash,
    pub(super) origin: Origin,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) enum Origin {
    File(PathBuf, Stamp),
    Url(String),
    /// The snapshot lists only this file.
    Hub(Snapshot, String),
    /// A file that the lock names, and that is not on this machine.
    Absent(Whence),
}

/// What the user should know of sources that are known only from the lock file.
pub(super) fn absence(sources: &[Source]) -> Option<String> {
    let absent = Vec::from_iter(
        sources
            .iter()
            .filter(|source| matches!(source.origin, Origin::Absent(_)))
            .map(Source::label),
    );
    (!absent.is_empty())
        .then(|| format!("not found here, and taken to be as locked: {}", quoted_few(absent)))
}

impl Source {
    pub fn label(&self) -> String {
        match &self.origin {
            Origin::File(path, _) => path.display().to_string(),
            Origin::Url(url) => http::without_secrets(url),
            Origin::Absent(file) => file.to_string(),
            Origin::Hub(snapshot, file) => format!("{}/{file}", snapshot.repo.id),
        }
    }

    pub fn is_on_hub(&self) -> bool {
        matches!(self.origin, Origin::Hub(..))
    }

    /// What another program would call the model that this file is part of, and its commit.
    pub fn home(&self) -> Option<(String, Option<String>)> {
        match &self.origin {
            Origin::File(path, _) => {
                Some((std::fs::canonicalize(path.parent()?).ok()?.display().to_string(), None))
            }
            Origin::Url(_) | Origin::Absent(_) => None,
            Origin::Hub(snapshot, _) => {
                Some((snapshot.repo.id.clone(), Some(snapshot.commit.clone())))
            }
        }
    }

    /// Fails if the file is no longer what was hashed.
    pub(super) fn verify(&self) -> Result<()> {
        if let Origin::File(path, stamp) = &self.origin {
            let is_same = Stamp::of(path)? == *stamp;
            ensure!(
                is_same,
                "{} changed while the stage ran, so nothing was kept; run again",
                path.display()
            );
        }
        Ok(())
    }

    /// Where it lies outside the store, if it has been fetched.
    pub(super) fn outside(&self) -> Option<PathBuf> {
        match &self.origin {
            Origin::File(path, _) => std::path::absolute(path).ok(),
            Origin::Url(_) | Origin::Absent(_) => None,
            Origin::Hub(snapshot, file) => snapshot.path(file).ok(),
        }
    }
}

/// A source is not on this machine, and may not be fetched now.
#[derive(Debug)]
pub struct NotFetched(pub String);

impl std::fmt::Display for NotFetched {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            out,
            "{} has not been downloaded; run once with a network, and without --offline or HF_HUB_OFFLINE",
            self.0
        )
    }
}

impl std::error::Error for NotFetched {}

/// The sources met in this run. A stored result refers to a base model by hash, and finds it here.
#[derive(Default)]
pub struct Known(Mutex<HashMap<Hash, Source>>);

impl Known {
    pub fn add(&self, sources: &[Source]) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .extend(sources.iter().map(|source| (source.hash, source.clone())));
    }

    pub fn get(&self, hash: Hash) -> Option<Source> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).get(&hash).cloned()
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fetch {
    /// For a plan, which leaves no trace.
    Never,
    Offline,
    IfMissing,
    /// Ask again what a URL or a revision holds.
    Afresh,
}

/// What an operator finds its sources with.
pub struct SourceResolver<'a> {
    pub(super) pipeline: &'a Pipeline,
    pub(super) step: &'a ResolvedStage,
    pub(super) store: &'a Store,
    pub(super) observer: &'a dyn Observer,
    pub(super) supply: Arc<RemoteCache<'a>>,
    pub(super) fetch: Fetch,
}

pub(super) fn resolve(pipeline: &Pipeline, stage: &Stage, parameter: &str, text: &str) -> PathBuf {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => pipeline.folder_of(stage, parameter).join(text),
    }
}

impl SourceResolver<'_> {
    /// The path that `parameter` spells as `text`.
    pub fn path(&self, parameter: &str, text: &str) -> PathBuf {
        resolve(self.pipeline, &self.step.stage, parameter, text)
    }

    pub fn file(&self, name: String, path: &Path) -> Result<Source> {
        let (hash, stamp) = self.store.hash_file(path)?;
        Ok(Source { name, hash, origin: Origin::File(path.to_owned(), stamp) })
    }

    pub fn url(&self, name: String, url: &str) -> Result<Source> {
        let hash = self.pinned(["url", url], || self.download(url))?;
        Ok(Source { name, hash, origin: Origin::Url(url.to_owned()) })
    }

    pub fn snapshot(&self, repo: &Repo, revision: &str) -> Result<Snapshot> {
        let kind = if repo.is_dataset { "dataset" } else { "model" };
        let pinned = self.pinned([kind, &repo.id, revision], || {
            self.may_fetch(&repo.id, hub::is_offline())?;
            repo.resolve(revision)
        });
        // What other tools have downloaded may be only part of a repository, so it is not pinned.
        let is_offline = self.fetch == Fetch::Offline || hub::is_offline();
        pinned.or_else(|error| repo.cached(revision).filter(|_| is_offline).ok_or(error))
    }

    pub fn hub_file(&self, name: String, snapshot: &Snapshot, file: &str) -> Result<Source> {
        let hash = self.pinned(["file", &snapshot.repo.id, &snapshot.commit, file], || {
            let path = snapshot.path(file)?;
            if path.exists() {
                Ok(self.store.hash_file(&path)?.0)
            } else {
                self.download_from_hub(snapshot, file)
            }
        })?;
        Ok(Source { name, hash, origin: Origin::Hub(snapshot.only(file), file.to_owned()) })
    }

    /// Where a source can be read. One that was fetched before and has gone is fetched again.
    pub fn locate(&self, source: &Source) -> Result<PathBuf> {
        let from_remote = || self.supply.fetch(&self.step.name, source.hash);
        let (path, hash) = match &source.origin {
            Origin::File(path, _) => return Ok(path.clone()),
            Origin::Absent(file) => {
                let mend = if matches!(file, Whence::Outside { .. }) {
                    "give the --set that names it"
                } else {
                    "put it back"
                };
                return from_remote().map_err(|why| anyhow!("{file} is not here, and {why}; {mend}, or have it pushed with `cache push --sources`"));
            }
            Origin::Url(url) => (
                self.store.blob(source.hash),
                from_remote().map_or_else(|_| self.download(url), |_| Ok(source.hash))?,
            ),
            Origin::Hub(snapshot, file) => {
                let path = snapshot.path(file)?;
                let found = self
                    .store
                    .hash_file(&path)
                    .ok()
                    .map(|(hash, _)| hash)
                    .filter(|&hash| hash == source.hash);
                (path, found.map_or_else(|| self.download_from_hub(snapshot, file), Ok)?)
            }
        };
        ensure!(
            hash == source.hash,
            "{} is no longer what it was when first downloaded or locked; \
                 to accept it, --force the stage that loads it, without --locked",
            source.label()
        );
        Ok(path)
    }

    fn pinned<T, const N: usize>(
        &self,
        what: [&str; N],
        fetch: impl FnOnce() -> Result<T>,
    ) -> Result<T>
    where
        T: serde::Serialize + serde::de::DeserializeOwned,
    {
        let name = Hash::of_parts(what);
        let pin = self.store.recall(PINS, name);
        let fetched = match (pin, self.fetch) {
            (Some(pin), Fetch::Afresh) if hub::is_offline() && what[0] != "url" => return Ok(pin),
            (None, _) | (_, Fetch::Afresh) => fetch()?,
            (Some(pin), _) => return Ok(pin),
        };
        if self.fetch != Fetch::Never {
            self.store.remember(PINS, name, &fetched)?;
        }
        Ok(fetched)
    }

    fn may_fetch(&self, what: &str, is_offline: bool) -> Result<()> {
        ensure!(
            !is_offline && matches!(self.fetch, Fetch::IfMissing | Fetch::Afresh),
            NotFetched(what.to_owned())
        );
        Ok(())
    }

    fn download(&self, url: &str) -> Result<Hash> {
        let label = http::without_secrets(url);
        self.may_fetch(&label, false)?;
        let claim = self.store.claim(Hash::of_parts(["url", url]), || ())?;
        let path = claim.scratch().join("download");
        http::download(url, None, &path, &self.watcher(&label))?;
        self.store.put_blob(&path)
    }

    fn download_from_hub(&self, snapshot: &Snapshot, file: &str) -> Result<Hash> {
        let label = format!("{}/{file}", snapshot.repo.id);
        self.may_fetch(&label, hub::is_offline())?;
        snapshot
            .download(file, &self.watcher(&label))
            .with_context(|| format!("could not download {label}"))?;
        Ok(self.store.hash_file(&snapshot.path(file)?)?.0)
    }

    fn watcher(&self, label: &str) -> impl Fn(u64, Option<u64>) {
        self.observer.info(&self.step.name, &format!("downloading {label}"));
        move |done, total| {
            self.observer.progress(
                &self.step.name,
                ProgressUpdate { done, total, unit: "bytes", detail: "" },
            )
        }
    }
}
