//! Names the files of a Hugging Face model folder, and finds each of them on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde_json::Value;

pub const CONFIG: &str = "config.json";
pub const GENERATION_CONFIG: &str = "generation_config.json";
pub const TOKENIZER: &str = "tokenizer.json";
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub const VOCABULARY: &str = "vocab.txt";
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
pub const WEIGHTS: &str = "model.safetensors";
pub const WEIGHT_INDEX: &str = "model.safetensors.index.json";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// The scalar head of a reward model. This file is tunegraph's own.
pub const REWARD_HEAD: &str = "reward_head.safetensors";

/// The arguments and the date for the chat template. This file is tunegraph's own too.
pub const CHAT_SETTINGS: &str = "chat_settings.json";

/// The files that say how a model reads and writes text. Training passes them on unchanged.
pub const TEXT_FILES: [&str; 5] =
    [TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, CHAT_SETTINGS, GENERATION_CONFIG];

/// Returns whether the file `name` is a shard of the base model's weights.
pub fn is_base_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && ![ADAPTER_WEIGHTS, REWARD_HEAD].contains(&name)
}

/// The path of each of a model's files, by its Hugging Face name. They need not share a folder.
#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, PathBuf>);

impl ModelFiles {
    pub fn get(&self, name: &str) -> Option<&Path> {
        self.0.get(name).map(PathBuf::as_path)
    }

    pub fn require(&self, name: &str) -> Result<&Path> {
        self.get(name).with_context(|| format!("the model has no {name}"))
    }

    pub fn base_weight_shards(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter(|(name, _)| is_base_weights(name)).map(|(_, path)| path.as_path())
    }

    /// Parses the file `name` as JSON. Returns null if the model has no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.get(name).map_or(Ok(Value::Null), read_json)
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_reader(std::io::BufReader::new(crate::text::open(path)?))
        .with_context(|| format!("{} is not valid JSON", path.display()))
}

/// How another program would find a model: by its folder, or by its id on the hub and a commit.
pub struct ModelLocation {
    pub name_or_path: String,
    pub commit: Option<String>,
}
