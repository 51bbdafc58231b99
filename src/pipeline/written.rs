//! The shape of a pipeline file, as it is written.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Resources;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct File {
    /// The version of the file format.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// A pipeline file that this one is laid over: maps merge, lists replace, and null removes.
    pub extends: Option<String>,
    /// The seed of every stage that has none of its own.
    pub seed: Value,
    /// Values that `${name}` stands for, and that `--set name=value` replaces.
    pub params: Option<Map<String, Value>>,
    /// The stages by name, in any order.
    pub stages: Option<Map<String, Value>>,
}

#[derive(Deserialize, JsonSchema)]
pub struct Stage {
    /// The operator.
    pub op: String,
    /// For each of the operator's inputs, STAGE or STAGE.OUTPUT. An empty input is one that is not given.
    #[expect(dead_code, reason = "`references` reads it, before the form can be checked")]
    pub inputs: Option<IndexMap<String, Option<Vec<String>>>>,
    /// The operator's parameters.
    pub with: Option<Map<String, Value>>,
    /// In place of the file's seed.
    pub seed: Option<u64>,
    /// Axes with their values. The stage runs for each combination, with `${axis}` standing for the value.
    #[expect(dead_code, reason = "`Declared` has read it")]
    pub matrix: Option<Map<String, Value>>,
    /// The axes whose arms `eval.compare` or `select.best` takes together. Unset, all of them.
    #[expect(dead_code, reason = "`Declared` has read it")]
    pub gather: Option<Vec<String>>,
    /// The key of a stored result to keep using, whatever changes.
    pub pin: Option<String>,
    pub resources: Option<Resources>,
}
