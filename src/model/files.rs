//! The files that make up a model, named as in a Hugging Face folder, wherever each one lies.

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

pub const REWARD_HEAD: &str = "reward_head.safetensors";

pub const TEXT_FILES: [&str; 4] = [TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, GENERATION_CONFIG];

pub fn is_base_weights(name: &str) -> bool {
    name.ends_with(".safetensors") && ![ADAPTER_WEIGHTS, REWARD_HEAD].contains(&name)
}

#[derive(Clone, Debug, Default)]
pub struct ModelFiles(pub BTreeMap<String, PathBuf>);

impl ModelFiles {
    pub fn get(&self, name: &str) -> Option<&Path> {
        self.0.get(name).map(PathBuf::as_path)
    }

    pub fn require(&self, name: &str) -> Result<&Path> {
        self.get(name).with_context(|| format!("the model has no {name}"))
    }

    /// The file's JSON, or null if the model has no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        self.get(name).map_or(Ok(Value::Null), read_json)
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    serde_json::from_reader(std::io::BufReader::new(crate::text::open(path)?))
        .with_context(|| format!("{} is not valid JSON", path.display()))
}
