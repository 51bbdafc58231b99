//! The requests to the Hub: resolving a revision, listing its files and downloading one of them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use reqwest::Url;
use reqwest::header::HeaderMap;
use serde::Deserialize;

use super::cache::is_masked;
use super::checksum::has_hash;
use super::environment::{endpoint, token};
use super::{HubRepo, HubSnapshot};
use crate::services::download::Download;
use crate::services::http::{self, DownloadProgressFn, GetRequest, status_of};

/// The response of the API's `revision` route.
#[derive(Deserialize)]
struct RevisionInfo {
    sha: String,
    #[serde(default)]
    siblings: Vec<HubRepoFile>,
}

/// A file as the `revision` route lists it, without its blob.
#[derive(Deserialize)]
struct HubRepoFile {
    rfilename: String,
}

/// A file or folder as the `tree` route lists it.
#[derive(Deserialize)]
struct TreeEntry {
    r#type: String,
    path: String,
    oid: String,
    lfs: Option<LfsPointer>,
}

/// The identity of a file that is stored in Git LFS. Its `oid` names the blob, in place of Git's.
#[derive(Deserialize)]
struct LfsPointer {
    oid: String,
}

impl HubRepo {
    /// Asks the Hub which commit `revision` points to now, and which files that commit has.
    pub fn resolve(&self, revision: &str, on_wait: &dyn Fn(&str)) -> Result<HubSnapshot> {
        let RevisionInfo { sha: commit, siblings } = self.revision_info(revision, on_wait)?;
        let files = match self.list_files(&commit, on_wait) {
            // A mirror may lack the `tree` route.
            Err(error) if status_of(&error) == Some(404) && !siblings.is_empty() => {
                let names = siblings.into_iter().map(|file| file.rfilename);
                names.map(|name| (name.clone(), invented_blob_name(&commit, &name))).collect()
            }
            files => files.map_err(|error| self.explain_refusal(error))?,
        };
        ensure!(!files.values().any(|blob| is_masked(blob)), self.gated_message());
        if revision != commit {
            self.save_ref(revision, &commit)?;
        }
        Ok(HubSnapshot { repo: self.clone(), commit, files })
    }

    fn revision_info(&self, revision: &str, on_wait: &dyn Fn(&str)) -> Result<RevisionInfo> {
        let url = self.api_url("revision", revision)?;
        let info = GetRequest { url: &url, token: token().as_deref(), on_wait }.json();
        let (info, _) = info.map_err(|error| match status_of(&error) {
            Some(400..=404) => error.context(format!(
                "the hub has no `{}` at revision `{revision}` that you may read; \
                 check the name, or set HF_TOKEN if it is private or gated",
                self.id
            )),
            _ => self.explain_refusal(error),
        })?;
        Ok(info)
    }

    /// Maps each file's path to the name of its blob.
    fn list_files(&self, commit: &str, on_wait: &dyn Fn(&str)) -> Result<BTreeMap<String, String>> {
        let mut files = BTreeMap::new();
        let mut next_page = Some(self.api_url("tree", commit)? + "?recursive=true");
        while let Some(url) = next_page {
            let (entries, headers): (Vec<TreeEntry>, _) =
                GetRequest { url: &url, token: token().as_deref(), on_wait }.json()?;
            next_page = next_page_url(&url, &headers);
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                files.insert(entry.path, entry.lfs.map_or(entry.oid, |lfs| lfs.oid));
            }
        }
        Ok(files)
    }

    /// Adds what to do about an error that comes from a missing token, or from a rate limit.
    fn explain_refusal(&self, error: anyhow::Error) -> anyhow::Error {
        match status_of(&error) {
            Some(401 | 403) => error.context(self.gated_message()),
            Some(429) => error.context("the hub limits the rate of requests; run again later, or set HF_TOKEN for a higher limit"),
            _ => error,
        }
    }

    fn gated_message(&self) -> String {
        let fix = match token() {
            Some(_) => {
                "the token in use has no access to it; accept its terms on the hub, or check HF_TOKEN"
            }
            None => "accept its terms on the hub, and set HF_TOKEN to a token of that account",
        };
        format!("`{}` is gated or private; {fix}", self.id)
    }

    fn api_url(&self, route: &str, revision: &str) -> Result<String> {
        let repo = ["api", self.repo_type()].into_iter().chain(self.id.split('/'));
        hub_url(repo.chain([route, revision]))
    }
}

impl HubSnapshot {
    /// Returns whether the bytes at `path` are those of `file`, as far as the hub's listing tells.
    pub fn is_intact(&self, file: &str, path: &Path) -> Result<bool> {
        let blob = self.blob_name(file)?;
        Ok(blob == invented_blob_name(&self.commit, file) || has_hash(path, &blob)?)
    }

    /// Puts `file` in the cache. A blob that is there already is used, unless `replace` is set.
    pub fn download(
        &self,
        file: &str,
        replace: bool,
        on_progress: DownloadProgressFn,
        on_wait: &dyn Fn(&str),
    ) -> Result<()> {
        let blob = &self.blob_name(file)?;
        let _lock = self
            .repo
            .lock_blob(blob, || on_wait("waiting for another program that downloads it"))?;
        let path = self.repo.blob_path(blob)?;
        if path.exists() && !replace {
            return self.link_to_blob(file, blob);
        }
        let prefix = self.repo.is_dataset.then_some("datasets");
        let segments = prefix
            .into_iter()
            .chain(self.repo.id.split('/'))
            .chain(["resolve", &self.commit])
            .chain(file.split('/'));
        let url = hub_url(segments)?;
        let token = token();
        let request = GetRequest { url: &url, token: token.as_deref(), on_wait };
        let check = &|path: &Path| {
            let message = "it arrived with another hash than the hub lists; run again";
            ensure!(self.is_intact(file, path)?, message);
            Ok(())
        };
        let download = Download { request, is_immutable: true, on_progress, check };
        download.save_as(&path).map_err(|error| self.repo.explain_refusal(error))?;
        self.link_to_blob(file, blob)
    }
}

/// Names a blob after its commit and path, for when its real name cannot be had.
pub(super) fn invented_blob_name(commit: &str, file: &str) -> String {
    blake3::hash(format!("{commit}/{file}").as_bytes()).to_string()
}

/// Reads the `link` header. Only its query is used, so that the token is never sent to another host.
fn next_page_url(url: &str, headers: &HeaderMap) -> Option<String> {
    let link = headers.get("link")?.to_str().ok()?;
    let (_, after_path) = link.split_once('?')?;
    let (query, _) = after_path.split_once(">; rel=\"next\"")?;
    Some(format!("{}?{query}", http::without_secrets(url)))
}

fn hub_url<'a>(segments: impl Iterator<Item = &'a str>) -> Result<String> {
    const NOT_A_URL: &str = "HF_ENDPOINT is not a URL";
    let mut url = Url::parse(&endpoint()).context(NOT_A_URL)?;
    url.path_segments_mut().ok().context(NOT_A_URL)?.pop_if_empty().extend(segments);
    Ok(url.into())
}
