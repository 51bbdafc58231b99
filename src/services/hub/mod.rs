//! A client for the Hugging Face Hub, which shares its cache on disk with the Python tools.
//!
//! The `hf-hub` crate would bring a second TLS stack and the Xet client, for the sake of a few requests.

mod api;
mod cache;
mod checksum;
mod dataset_card;
mod dataset_splits;
mod environment;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use self::dataset_card::Subset;
pub use self::environment::is_offline;

/// A model or dataset repository on the Hub.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HubRepo {
    pub is_dataset: bool,
    /// The repository's name, such as `HuggingFaceTB/SmolLM2-135M`.
    pub id: String,
}

/// The list of a repository's files at one commit. The files need not have been downloaded.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HubSnapshot {
    pub repo: HubRepo,
    pub commit: String,
    /// Maps each file's path to the name of its blob in the cache.
    pub files: BTreeMap<String, String>,
}

impl HubRepo {
    /// Returns whether `id` has the form `NAME` or `OWNER/NAME`.
    pub fn is_valid_id(id: &str) -> bool {
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_alphanumeric())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
        };
        id.split('/').count() <= 2 && id.split('/').all(is_name)
    }

    /// Returns the word for this type of repository in API paths and cache folders.
    fn repo_type(&self) -> &'static str {
        if self.is_dataset { "datasets" } else { "models" }
    }
}

impl HubSnapshot {
    /// Returns a copy that lists `file` and no other.
    pub fn with_only_file(&self, file: &str) -> Self {
        let entry = self.files.get(file).map(|blob| (file.to_owned(), blob.clone()));
        Self {
            repo: self.repo.clone(),
            commit: self.commit.clone(),
            files: entry.into_iter().collect(),
        }
    }
}
