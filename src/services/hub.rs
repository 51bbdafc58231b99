//! The Hugging Face hub, and the cache on disk that is shared with its Python tools.
//!
//! The `hf-hub` crate would bring a second TLS stack and the Xet client for these two requests.

use std::collections::BTreeMap;
use std::env;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use reqwest::{StatusCode, Url};
use serde::{Deserialize, Serialize};

use super::http::{self, Refusal, Watcher};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Repo {
    pub is_dataset: bool,
    /// Such as `HuggingFaceTB/SmolLM2-135M`.
    pub id: String,
}

/// A repository at one commit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub repo: Repo,
    pub commit: String,
    /// Each file's path, and the name of its blob in the shared cache.
    pub files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Revision {
    sha: String,
    #[serde(default)]
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

#[derive(Deserialize)]
struct Entry {
    r#type: String,
    path: String,
    oid: String,
    lfs: Option<Lfs>,
}

#[derive(Deserialize)]
struct Lfs {
    oid: String,
}

pub fn is_offline() -> bool {
    variable("HF_HUB_OFFLINE")
        .is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

impl Repo {
    pub fn is_id(id: &str) -> bool {
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split('/').count() <= 2 && id.split('/').all(is_name)
    }

    /// Asks the hub what `revision` is now.
    pub fn resolve(&self, revision: &str) -> Result<Snapshot> {
        let asked = http::get(&self.api(["revision", revision])?, token().as_deref(), |reply| {
            Ok(serde_json::from_reader(reply)?)
        });
        let Revision { sha: commit, siblings } =
            asked.map_err(|error| match error.downcast_ref() {
                Some(Refusal(status)) if status.is_client_error() => error.context(format!(
                    "the hub has no `{}` at revision `{revision}` that you may read; \
                     check the name, or set HF_TOKEN if it is private or gated",
                    self.id
                )),
                _ => error,
            })?;

        let files = match self.tree(&commit) {
            // A mirror may have no tree. The revision names the files too, though not their blobs.
            Err(error)
                if matches!(error.downcast_ref(), Some(Refusal(StatusCode::NOT_FOUND)))
                    && !siblings.is_empty() =>
            {
                let blob =
                    |file: &str| blake3::hash(format!("{commit}/{file}").as_bytes()).to_string();
                siblings
                    .iter()
                    .map(|file| (file.rfilename.clone(), blob(&file.rfilename)))
                    .collect()
            }
            tree => tree?,
        };
        if revision != commit && !self.folder()?.join("refs").join(inside(revision)?).exists() {
            let reference = self.folder()?.join("refs").join(revision);
            fs_err::create_dir_all(reference.parent().unwrap_or(&reference))?;
            fs_err::write(reference, &commit)?;
        }
        Ok(Snapshot { repo: self.clone(), commit, files })
    }

    /// Each file's path, and the name of its blob.
    fn tree(&self, commit: &str) -> Result<BTreeMap<String, String>> {
        let mut files = BTreeMap::new();
        let mut page = Some(self.api(["tree", commit])? + "?recursive=true");
        while let Some(address) = page.take() {
            let entries: Vec<Entry> = http::get(&address, token().as_deref(), |reply| {
                let link = reply.headers().get("link").and_then(|link| link.to_str().ok());
                // Only the query is taken, so that the token stays with the hub.
                let query = link.and_then(|link| {
                    Some(link.split_once('?')?.1.split_once(">; rel=\"next\"")?.0)
                });
                page = query.map(|query| format!("{}?{query}", http::without_secrets(&address)));
                Ok(serde_json::from_reader(std::io::BufReader::new(reply))?)
            })?;
            let entries = entries.into_iter().filter(|entry| entry.r#type == "file");
            files.extend(
                entries.map(|entry| (entry.path, entry.lfs.map_or(entry.oid, |lfs| lfs.oid))),
            );
        }
        Ok(files)
    }

    fn api(&self, tail: [&str; 2]) -> Result<String> {
        url(["api", self.kind()].into_iter().chain(self.id.split('/')).chain(tail))
    }

    /// What the shared cache holds of `revision`, for when the hub cannot be asked.
    pub fn cached(&self, revision: &str) -> Option<Snapshot> {
        let folder = self.folder().ok()?;
        let named = std::fs::read_to_string(folder.join("refs").join(inside(revision).ok()?));
        let commit = named.map_or(revision.to_owned(), |commit| commit.trim().to_owned());
        let root = folder.join("snapshots").join(inside(&commit).ok()?);
        let paths =
            glob::glob(&format!("{}/**/*", glob::Pattern::escape(root.to_str()?))).ok()?.flatten();
        let entry = |path: PathBuf| {
            let blob = std::fs::canonicalize(&path).ok().filter(|blob| blob.is_file())?;
            Some((
                path.strip_prefix(&root).ok()?.to_str()?.to_owned(),
                blob.file_name()?.to_str()?.to_owned(),
            ))
        };
        let files: BTreeMap<_, _> = paths.filter_map(entry).collect();
        (!files.is_empty()).then(|| Snapshot { repo: self.clone(), commit, files })
    }

    fn kind(&self) -> &'static str {
        if self.is_dataset { "datasets" } else { "models" }
    }

    fn folder(&self) -> Result<PathBuf> {
        let cache =
            variable("HF_HUB_CACHE").map(PathBuf::from).or_else(|| Some(home()?.join("hub")));
        let name = format!("{}--{}", self.kind(), self.id.replace('/', "--"));
        Ok(std::path::absolute(cache.context("there is no home folder; set HF_HOME")?)?.join(name))
    }
}

impl Snapshot {
    pub fn only(&self, file: &str) -> Self {
        let files = self.files.get(file).map(|blob| (file.to_owned(), blob.clone()));
        Self {
            repo: self.repo.clone(),
            commit: self.commit.clone(),
            files: files.into_iter().collect(),
        }
    }

    /// Where `file` is once it has been downloaded.
    pub fn path(&self, file: &str) -> Result<PathBuf> {
        Ok(self.repo.folder()?.join("snapshots").join(inside(&self.commit)?).join(inside(file)?))
    }

    /// Downloads `file`, in place of any copy that the shared cache has.
    pub fn download(&self, file: &str, watcher: Watcher) -> Result<()> {
        let blob = inside(
            self.files
                .get(file)
                .with_context(|| format!("`{}` has no file {file}", self.repo.id))?,
        )?;
        let prefix = self.repo.is_dataset.then_some("datasets");
        let parts = prefix
            .into_iter()
            .chain(self.repo.id.split('/'))
            .chain(["resolve", &self.commit])
            .chain(file.split('/'));
        http::download(
            &url(parts)?,
            token().as_deref(),
            &self.repo.folder()?.join("blobs").join(blob),
            watcher,
        )?;

        let link = self.path(file)?;
        let folder = link.parent().unwrap_or(&link);
        fs_err::create_dir_all(folder)?;
        let target = Path::new(&"../".repeat(1 + file.split('/').count())).join("blobs").join(blob);
        let made = tempfile::Builder::new()
            .make_in(folder, |path| std::os::unix::fs::symlink(&target, path))?;
        Ok(made.persist(&link).map_err(|error| error.error)?)
    }
}

fn url<'a>(parts: impl Iterator<Item = &'a str>) -> Result<String> {
    let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
    let mut url = Url::parse(&endpoint).context("HF_ENDPOINT is not a URL")?;
    url.path_segments_mut().ok().context("HF_ENDPOINT is not a URL")?.pop_if_empty().extend(parts);
    Ok(url.into())
}

/// A name from a server or a pipeline, which must not lead out of the folder that it is joined to.
fn inside(name: &str) -> Result<&str> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    ensure!(is_inside && !name.is_empty(), "`{name}` is not a path inside a repository");
    Ok(name)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn home() -> Option<PathBuf> {
    let caches = || {
        variable("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache")))
    };
    variable("HF_HOME").map(PathBuf::from).or_else(|| Some(caches()?.join("huggingface")))
}

fn token() -> Option<String> {
    let saved = || std::fs::read_to_string(home()?.join("token")).ok();
    variable("HF_TOKEN").or_else(saved).map(|token| token.trim().to_owned())
}
