//! The requests to the Hub: resolving a revision, listing its files and downloading one of them.

use std::collections::BTreeMap;
use std::io::BufReader;

use anyhow::{Context, Result};
use reqwest::blocking::Response;
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::environment::{endpoint, token};
use super::{HubRepo, HubSnapshot};
use crate::services::http::{self, DownloadProgressFn, HttpStatusError};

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
    pub fn resolve(&self, revision: &str) -> Result<HubSnapshot> {
        let RevisionInfo { sha: commit, siblings } = self.revision_info(revision)?;
        let files = match self.list_files(&commit) {
            // A mirror may lack the `tree` route.
            Err(error) if is_not_found(&error) && !siblings.is_empty() => {
                invent_blob_names(&commit, &siblings)
            }
            files => files?,
        };
        if revision != commit {
            self.save_ref(revision, &commit)?;
        }
        Ok(HubSnapshot { repo: self.clone(), commit, files })
    }

    fn revision_info(&self, revision: &str) -> Result<RevisionInfo> {
        let url = self.api_url("revision", revision)?;
        let info =
            http::get(&url, token().as_deref(), |response| Ok(serde_json::from_reader(response)?));
        info.map_err(|error| match error.downcast_ref() {
            Some(HttpStatusError(status)) if status.is_client_error() => error.context(format!(
                "the hub has no `{}` at revision `{revision}` that you may read; \
                 check the name, or set HF_TOKEN if it is private or gated",
                self.id
            )),
            _ => error,
        })
    }

    /// Maps each file's path to the name of its blob.
    fn list_files(&self, commit: &str) -> Result<BTreeMap<String, String>> {
        let mut files = BTreeMap::new();
        let mut next_page = Some(self.api_url("tree", commit)? + "?recursive=true");
        while let Some(url) = next_page.take() {
            let entries: Vec<TreeEntry> = http::get(&url, token().as_deref(), |response| {
                next_page = next_page_url(&url, &response);
                Ok(serde_json::from_reader(BufReader::new(response))?)
            })?;
            for entry in entries.into_iter().filter(|entry| entry.r#type == "file") {
                files.insert(entry.path, entry.lfs.map_or(entry.oid, |lfs| lfs.oid));
            }
        }
        Ok(files)
    }

    fn api_url(&self, route: &str, revision: &str) -> Result<String> {
        let repo = ["api", self.repo_type()].into_iter().chain(self.id.split('/'));
        hub_url(repo.chain([route, revision]))
    }
}

impl HubSnapshot {
    /// Downloads `file` into the cache, replacing any copy that is there.
    pub fn download(&self, file: &str, on_progress: DownloadProgressFn) -> Result<()> {
        let blob = self.blob_name(file)?;
        let prefix = self.repo.is_dataset.then_some("datasets");
        let segments = prefix
            .into_iter()
            .chain(self.repo.id.split('/'))
            .chain(["resolve", &self.commit])
            .chain(file.split('/'));
        let url = hub_url(segments)?;
        http::download(&url, token().as_deref(), &self.repo.blob_path(blob)?, on_progress)?;
        self.link_to_blob(file, blob)
    }
}

fn is_not_found(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref(), Some(HttpStatusError(StatusCode::NOT_FOUND)))
}

/// Names each file's blob after its commit and path, for when the real names cannot be had.
fn invent_blob_names(commit: &str, siblings: &[HubRepoFile]) -> BTreeMap<String, String> {
    let blob_name = |file: &str| blake3::hash(format!("{commit}/{file}").as_bytes()).to_string();
    siblings.iter().map(|file| (file.rfilename.clone(), blob_name(&file.rfilename))).collect()
}

/// Reads the `link` header. Only its query is used, so that the token is never sent to another host.
fn next_page_url(url: &str, response: &Response) -> Option<String> {
    let link = response.headers().get("link")?.to_str().ok()?;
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
