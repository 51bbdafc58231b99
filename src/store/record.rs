//! Defines the record that is stored for a finished stage.
//!
//! These types are the stored format, so their field names and field order must not change.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Hash;
use super::layout::check_file_name;

/// The name of the JSON field that holds a stored record's checksum.
const CHECKSUM_FIELD: &str = "seal";

/// The result of one stage, which is stored under its cache key, like Bazel's `ActionResult`. It
/// refers to its output files by hash.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StageRecord {
    pub op: String,
    /// Everything that the result was computed from.
    pub facts: KeyFacts,
    pub outputs: IndexMap<String, Artifact>,
    pub metrics: Metrics,
    /// The stage's messages for the user, such as how many rows it dropped.
    pub notes: Vec<String>,
    /// How long the stage took to run.
    pub seconds: f64,
}

/// The numbers that a stage reports, by name.
pub type Metrics = IndexMap<String, f64>;
/// The content hash of each of a stage's outputs, by name.
pub type OutputHashes = IndexMap<String, Hash>;
/// The facts that a cache key is computed from, by name.
pub type KeyFacts = BTreeMap<String, KeyFact>;

/// One thing that a result depends on, such as a parameter or the content of an input.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct KeyFact {
    /// A parameter as JSON, or a hash.
    pub value: String,
    /// Whether this is a parameter at its default. Such a fact is left out of the cache key, and is
    /// recorded only to explain why a stage reruns.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_default: bool,
}

/// One output of a stage, such as a table or a model, as a set of named files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub kind: String,
    pub files: BTreeMap<String, StoredFile>,
}

/// One file of an artifact, which is known by the hash of its content.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredFile {
    pub hash: Hash,
    /// Whether the file is a source that stays outside the store, such as a base model's weights.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
}

impl Artifact {
    /// Returns the hash of its kind, file names and contents. Where the files are kept does not count.
    pub fn hash(&self) -> Hash {
        let files =
            self.files.iter().flat_map(|(name, file)| [name.clone(), file.hash.to_string()]);
        Hash::of_parts([self.kind.clone()].into_iter().chain(files))
    }

    /// Returns the hashes of the files that are kept in the store.
    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.files.values().filter(|file| !file.external).map(|file| file.hash)
    }
}

impl StageRecord {
    /// Returns the JSON that is stored for this record, which includes a checksum. The checksum
    /// catches damage that leaves valid JSON, and a record that is filed under the wrong key.
    pub fn to_stored_json(&self, key: Hash) -> serde_json::Result<Value> {
        let mut stored = serde_json::to_value(self)?;
        stored[CHECKSUM_FIELD] = checksum(key, &stored).into();
        Ok(stored)
    }

    /// Reads a stored record. Returns `None` if it is malformed, has a wrong checksum or has an
    /// unsafe name. A record without a checksum is accepted.
    pub fn from_stored_json(key: Hash, mut stored: Value) -> Option<Self> {
        let stored_checksum = stored.as_object_mut()?.shift_remove(CHECKSUM_FIELD);
        if stored_checksum.is_some_and(|expected| expected != checksum(key, &stored)) {
            return None;
        }
        serde_json::from_value(stored).ok().filter(Self::has_safe_names)
    }

    pub fn output_hashes(&self) -> OutputHashes {
        self.outputs.iter().map(|(name, artifact)| (name.clone(), artifact.hash())).collect()
    }

    /// Returns the blobs that must exist for this record to be usable.
    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.outputs.values().flat_map(Artifact::blobs)
    }

    /// Returns whether no output name or file name could lead out of a view, where they become paths.
    fn has_safe_names(&self) -> bool {
        let file_names = self.outputs.values().flat_map(|artifact| artifact.files.keys());
        self.outputs.keys().chain(file_names).all(|name| check_file_name(name).is_ok())
    }
}

fn checksum(key: Hash, record: &Value) -> String {
    Hash::of_parts([key.to_string(), record.to_string()]).to_string()
}
