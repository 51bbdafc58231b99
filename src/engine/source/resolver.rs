//! Turns paths, URLs and hub revisions into sources, and downloads them when needed.
//!
//! What a URL or a hub revision holds is pinned in the store when it is first fetched, so later
//! runs need no network.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::origin::{Origin, PortableOrigin};
use super::{KnownSources, Source};
use crate::engine::cache::RemoteCache;
use crate::engine::observer::{Observer, ProgressUpdate};
use crate::pipeline::{Pipeline, Stage};
use crate::services::download::Download;
use crate::services::http::{self, GetRequest};
use crate::services::hub::{self, HubRepo, HubSnapshot};
use crate::store::{Artifact, Hash, Store, StoredFile};

/// The store's namespace for what each URL and hub revision held when it was first fetched.
const PINS_NAMESPACE: &str = "sources";

/// When a source may be downloaded.
#[derive(Clone, Copy, PartialEq)]
pub enum FetchPolicy {
    /// Download nothing and pin nothing. A plan uses this, since it must leave no trace.
    Never,
    /// Download nothing, but accept what other tools have put in the hub's cache.
    Offline,
    IfMissing,
    /// Ask again what a URL or a revision holds, even if it is pinned.
    Refresh,
}

/// The error for a source that is not on this machine, and may not be downloaded now. It holds the
/// source's label.
#[derive(Debug)]
pub struct NotDownloaded(pub String);

impl std::fmt::Display for NotDownloaded {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(
            out,
            "{} has not been downloaded; run once with a network, and without --offline or HF_HUB_OFFLINE",
            self.0
        )
    }
}

impl std::error::Error for NotDownloaded {}

/// Resolves `text`, the value of a stage's `parameter`, to a path. `~/` stands for the home folder,
/// and a relative path starts at the folder of the file that set the parameter.
pub fn resolve_path(pipeline: &Pipeline, stage: &Stage, parameter: &str, text: &str) -> PathBuf {
    match text.strip_prefix("~/").zip(std::env::home_dir()) {
        Some((rest, home)) => home.join(rest),
        None => pipeline.base_folder_of(stage, parameter).join(text),
    }
}

/// Finds, hashes and downloads the sources of one stage. It is the argument of `Operator::sources`.
pub struct SourceResolver<'a> {
    /// The stage's full name, under which downloads are reported.
    pub(in crate::engine) stage_name: &'a str,
    pub(in crate::engine) declaration: &'a Stage,
    pub(in crate::engine) pipeline: &'a Pipeline,
    pub(in crate::engine) store: &'a Store,
    pub(in crate::engine) observer: &'a dyn Observer,
    pub(in crate::engine) remote_cache: &'a RemoteCache<'a>,
    pub(in crate::engine) known_sources: &'a KnownSources,
    pub(in crate::engine) fetch: FetchPolicy,
}

impl SourceResolver<'_> {
    /// Resolves `text`, the value of `parameter`, to a path.
    pub fn path(&self, parameter: &str, text: &str) -> PathBuf {
        resolve_path(self.pipeline, self.declaration, parameter, text)
    }

    /// Returns the folder of the pipeline file that sets `parameter`.
    pub fn pipeline_folder(&self, parameter: &str) -> &Path {
        self.pipeline.folder_of_file_setting(self.declaration, parameter)
    }

    /// Returns the local file at `path` as the source called `name`.
    pub fn file(&self, name: String, path: &Path) -> Result<Source> {
        let (hash, stamp) = self.store.hash_file(path)?;
        Ok(Source { name, hash, origin: Origin::File(path.to_owned(), stamp) })
    }

    /// Returns the file at `url` as the source called `name`.
    pub fn url(&self, name: String, url: &str) -> Result<Source> {
        let hash = self.pinned_or_fetch(&["url", url], || self.download_url(url))?;
        Ok(Source { name, hash, origin: Origin::Url(url.to_owned()) })
    }

    /// Resolves a revision of a repository on the hub to a commit and its list of files.
    pub fn snapshot(&self, repo: &HubRepo, revision: &str) -> Result<HubSnapshot> {
        let kind = if repo.is_dataset { "dataset" } else { "model" };
        let pinned = self.pinned_or_fetch(&[kind, &repo.id, revision], || {
            self.ensure_may_download(&repo.id, hub::is_offline())?;
            repo.resolve(revision, &|message| self.info(message))
        });
        // What other tools have downloaded may be only part of a repository, so it is not pinned.
        let is_offline = self.fetch == FetchPolicy::Offline || hub::is_offline();
        pinned.or_else(|error| repo.cached_snapshot(revision).filter(|_| is_offline).ok_or(error))
    }

    /// Returns one file of `snapshot` as the source called `name`.
    pub fn hub_file(&self, name: String, snapshot: &HubSnapshot, file: &str) -> Result<Source> {
        self.mend_hub_cache(snapshot)?;
        let id = ["file", &snapshot.repo.id, &snapshot.commit, file];
        let hash = self.pinned_or_fetch(&id, || {
            let path = snapshot.local_path(file)?;
            if !path.exists() {
                self.download_from_hub(snapshot, file, false)
            } else if self.fetch == FetchPolicy::Refresh && !snapshot.is_intact(file, &path)? {
                self.download_from_hub(snapshot, file, true)
            } else {
                self.hash_of(&path)
            }
        })?;
        Ok(Source {
            name,
            hash,
            origin: Origin::Hub(snapshot.with_only_file(file), file.to_owned()),
        })
    }

    /// Returns the path at which a source can be read. A download that has been deleted is fetched again.
    pub fn locate(&self, source: &Source) -> Result<PathBuf> {
        match &source.origin {
            Origin::File(path, _) => Ok(path.clone()),
            Origin::Absent(origin) => self.fetch_absent(origin, source.hash),
            Origin::Url(url) => {
                if self.remote_cache.fetch_blob(self.stage_name, source.hash).is_err() {
                    ensure_same_bytes(source, self.download_url(url)?)?;
                }
                Ok(self.store.blob_path(source.hash))
            }
            Origin::Hub(snapshot, file) => {
                self.mend_hub_cache(snapshot)?;
                let path = snapshot.local_path(file)?;
                if !path.exists() {
                    self.download_from_hub(snapshot, file, false)?;
                }
                if self.hash_of(&path).ok() != Some(source.hash) {
                    ensure_same_bytes(source, self.download_from_hub(snapshot, file, true)?)?;
                }
                Ok(path)
            }
        }
    }

    /// Returns the path at which each file of an artifact can be read, after fetching any that is missing.
    pub(in crate::engine) fn locate_artifact(
        &self,
        artifact: &Artifact,
    ) -> Result<BTreeMap<String, PathBuf>> {
        let files = artifact.files.iter();
        files.map(|(name, file)| Ok((name.clone(), self.locate_stored_file(name, file)?))).collect()
    }

    fn locate_stored_file(&self, name: &str, file: &StoredFile) -> Result<PathBuf> {
        if !file.external {
            return self.remote_cache.require_blob(self.stage_name, file.hash);
        }
        let source = self.known_sources.get(file.hash).with_context(|| {
            format!("no stage before this one loads the {name} that this result was made with")
        })?;
        self.locate(&source)
    }

    /// Fetches from a remote a local file that the lock file names, and this machine lacks.
    fn fetch_absent(&self, origin: &PortableOrigin, hash: Hash) -> Result<PathBuf> {
        let fix = match origin {
            PortableOrigin::Outside { .. } => "give the --set that names it",
            _ => "put it back",
        };
        self.remote_cache.fetch_blob(self.stage_name, hash).map_err(|why| {
            anyhow!(
                "{origin} is not here, and {why}; {fix}, or have it pushed with `cache push --sources`"
            )
        })
    }

    /// Returns the value that is pinned under `id`, or else calls `fetch` and pins what it returns.
    /// The first part of `id` is `url`, or else the kind of thing on the hub.
    fn pinned_or_fetch<T: Serialize + DeserializeOwned>(
        &self,
        id: &[&str],
        fetch: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        let name = Hash::of_parts(id.iter().copied());
        if let Some(pinned) = self.store.get_json(PINS_NAMESPACE, name) {
            let is_on_hub = id[0] != "url";
            if self.fetch != FetchPolicy::Refresh || (is_on_hub && hub::is_offline()) {
                return Ok(pinned);
            }
        }
        let fetched = fetch()?;
        if self.fetch != FetchPolicy::Never {
            self.store.put_json(PINS_NAMESPACE, name, &fetched)?;
        }
        Ok(fetched)
    }

    fn ensure_may_download(&self, label: &str, is_offline: bool) -> Result<()> {
        let is_allowed = matches!(self.fetch, FetchPolicy::IfMissing | FetchPolicy::Refresh);
        ensure!(is_allowed && !is_offline, NotDownloaded(label.to_owned()));
        Ok(())
    }

    /// Downloads a URL into the store, and returns the hash of its bytes.
    fn download_url(&self, url: &str) -> Result<Hash> {
        let label = http::without_secrets(url);
        self.ensure_may_download(&label, false)?;
        let claim = self.store.lock_key(Hash::of_parts(["url", url]), || ())?;
        let path = claim.scratch().join("download");
        let request = GetRequest { url, token: None, on_wait: &|message| self.info(message) };
        let on_progress = &self.announce_download(&label);
        let check = &|path: &Path| ensure_no_web_page(path, &label);
        Download { request, is_immutable: false, on_progress, check }.save_as(&path)?;
        self.store.put_blob(&path)
    }

    /// Downloads a file into the hub's cache, and returns the hash of its bytes.
    fn download_from_hub(&self, snapshot: &HubSnapshot, file: &str, replace: bool) -> Result<Hash> {
        let label = format!("{}/{file}", snapshot.repo.id);
        self.ensure_may_download(&label, hub::is_offline())?;
        snapshot
            .download(file, replace, &self.announce_download(&label), &|message| self.info(message))
            .with_context(|| format!("could not download {label}"))?;
        self.hash_of(&snapshot.local_path(file)?)
    }

    /// Repairs what an earlier release may have damaged in the hub's cache. A plan leaves it alone.
    fn mend_hub_cache(&self, snapshot: &HubSnapshot) -> Result<()> {
        if self.fetch == FetchPolicy::Never { Ok(()) } else { snapshot.repo.remove_masked_blob() }
    }

    fn info(&self, message: &str) {
        self.observer.info(self.stage_name, message);
    }

    /// Tells the user that a download starts, and returns the callback for its progress.
    fn announce_download(&self, label: &str) -> impl Fn(u64, Option<u64>) {
        self.info(&format!("downloading {label}"));
        move |done, total| {
            self.observer.progress(self.stage_name, ProgressUpdate::bytes(done, total))
        }
    }

    fn hash_of(&self, path: &Path) -> Result<Hash> {
        let (hash, _stamp) = self.store.hash_file(path)?;
        Ok(hash)
    }
}

/// Fails on a page for people, such as a notice of maintenance, which must not be pinned as the data.
fn ensure_no_web_page(path: &Path, label: &str) -> Result<()> {
    let mut start = vec![];
    fs_err::File::open(path)?.take(256).read_to_end(&mut start)?;
    let start = start.trim_ascii_start().to_ascii_lowercase();
    ensure!(
        !start.starts_with(b"<!doctype html") && !start.starts_with(b"<html"),
        "{label} gave a web page; use the address of the raw file, or run again if the server is down"
    );
    Ok(())
}

/// Fails if a source that was downloaded again has other bytes than before.
fn ensure_same_bytes(source: &Source, downloaded: Hash) -> Result<()> {
    ensure!(
        downloaded == source.hash,
        "{} is no longer what it was when first downloaded or locked; \
         to accept it, --force the stage that loads it, without --locked",
        source.label()
    );
    Ok(())
}
