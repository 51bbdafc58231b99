//! The shape of a pipeline file, as it is written.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct File {
    /// The version of the file format.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// Read once `params` are known, as each stage is.
    pub seed: Value,
    pub params: Option<Map<String, Value>>,
    pub stages: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Stage {
    pub op: String,
    /// An empty input is one that is not given.
    pub inputs: Option<IndexMap<String, Option<Vec<String>>>>,
    pub with: Option<Map<String, Value>>,
    pub seed: Option<u64>,
    pub resources: Option<Resources>,
}

/// What a stage needs of a machine. It never affects a result.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
pub struct Resources {
    #[schemars(range(min = 1))]
    pub cpus: Option<usize>,
    #[expect(dead_code, reason = "a run on one machine uses the GPU that `--device` names")]
    pub gpus: Option<usize>,
    /// Such as `8G`.
    #[expect(dead_code, reason = "a run on one machine does not ration memory")]
    pub memory: Option<Amount>,
    /// Such as `2h`.
    #[expect(dead_code, reason = "a run on one machine has no time limit")]
    pub time: Option<Amount>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "as for `memory` and `time`")]
pub enum Amount {
    Number(f64),
    WithUnit(String),
}
