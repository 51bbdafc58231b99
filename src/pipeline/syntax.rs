//! Defines the syntax of a pipeline file: the keys at its top level, and those of a stage.
//!
//! The doc comments below go into the JSON Schema, so users read them in their editor.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::Resources;

/// A pipeline: a graph of stages, and the parameters that they share.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
pub struct PipelineYaml {
    /// The version of the file format.
    #[schemars(range(min = 1, max = 1))]
    pub version: Option<u32>,
    /// The path of a pipeline file that this one builds on. Maps are merged, lists are replaced, and null removes a key.
    pub extends: Option<String>,
    /// The random seed of every stage that does not set its own.
    pub seed: Value,
    /// Named values. Use one as `${name}`, and override it with `--set name=value`.
    pub params: Option<Map<String, Value>>,
    /// The stages by name, in any order.
    pub stages: Option<Map<String, Value>>,
}

/// A stage, which runs one operator on the outputs of other stages.
#[derive(Deserialize, JsonSchema)]
pub struct StageYaml {
    /// The operator.
    pub op: String,
    /// Where each of the operator's inputs comes from, as STAGE or STAGE.OUTPUT. An input that is left empty counts as not given.
    #[expect(dead_code, reason = "`input_references` reads it from the unchecked value")]
    pub inputs: Option<IndexMap<String, Option<Vec<String>>>>,
    /// The operator's parameters.
    pub with: Option<Map<String, Value>>,
    /// The random seed of this stage, in place of the file's `seed`.
    pub seed: Option<u64>,
    /// Axes, each with its values. The stage runs once for each combination (an arm), and `${axis}` stands for the arm's value.
    #[expect(dead_code, reason = "`DeclaredStage` reads it from the unchecked value")]
    pub matrix: Option<Map<String, Value>>,
    /// The axes whose arms `eval.compare` or `select.best` takes together. The default is all of them.
    #[expect(dead_code, reason = "`DeclaredStage` reads it from the unchecked value")]
    pub gather: Option<Vec<String>>,
    /// The cache key of a stored result. The stage keeps using that result, whatever else changes.
    pub pin: Option<String>,
    pub resources: Option<Resources>,
}
