//! What is kept of a stage that has run. These types are the stored format.

use std::collections::BTreeMap;

use indexmap::IndexMap;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Hash;

const SEAL: &str = "seal";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub op: String,
    /// All that the result was computed from.
    pub facts: Facts,
    pub outputs: IndexMap<String, Artifact>,
    pub metrics: Metrics,
    /// What the stage had to say, such as how many rows it dropped.
    pub notes: Vec<String>,
    pub seconds: f64,
}

pub type Metrics = IndexMap<String, f64>;
pub type Outputs = IndexMap<String, Hash>;
pub type Facts = BTreeMap<String, Fact>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fact {
    /// A parameter as JSON, or a hash.
    pub value: String,
    /// A default is kept to explain changes with, and is left out of the key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_default: bool,
}

/// One output of a stage: a table or a model, as named files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Artifact {
    pub kind: String,
    pub files: BTreeMap<String, StoredFile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct StoredFile {
    pub hash: Hash,
    /// An external file is a source that stays where it is, such as a base model's weights.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub external: bool,
}

impl Artifact {
    /// The hash of its contents, wherever they are kept.
    pub fn hash(&self) -> Hash {
        let files =
            self.files.iter().flat_map(|(name, file)| [name.clone(), file.hash.to_string()]);
        Hash::of_parts([self.kind.clone()].into_iter().chain(files))
    }

    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.files.values().filter(|file| !file.external).map(|file| file.hash)
    }
}

impl Record {
    /// As it is stored. The seal catches damage that leaves valid JSON, and a record under the wrong key.
    pub fn sealed(&self, key: Hash) -> serde_json::Result<Value> {
        let mut stored = serde_json::to_value(self)?;
        stored[SEAL] = seal(key, &stored).into();
        Ok(stored)
    }

    pub fn unsealed(key: Hash, mut stored: Value) -> Option<Self> {
        let found = stored.as_object_mut()?.shift_remove(SEAL);
        let is_intact = found.is_none_or(|found| found == seal(key, &stored));
        serde_json::from_value(stored)
            .ok()
            .filter(|record: &Self| is_intact && record.has_plain_names())
    }

    pub fn output_hashes(&self) -> Outputs {
        self.outputs.iter().map(|(name, artifact)| (name.clone(), artifact.hash())).collect()
    }

    /// Its names become those of files, and must not lead anywhere else.
    fn has_plain_names(&self) -> bool {
        let files = self.outputs.values().flat_map(|artifact| artifact.files.keys());
        self.outputs.keys().chain(files).all(|name| super::view::plain(name).is_ok())
    }

    /// The blobs that must exist for this record to be of use.
    pub fn blobs(&self) -> impl Iterator<Item = Hash> {
        self.outputs.values().flat_map(Artifact::blobs)
    }
}

fn seal(key: Hash, record: &Value) -> String {
    Hash::of_parts([key.to_string(), record.to_string()]).to_string()
}
