//! What an operator is. Its struct of parameters gives the validation, the key and the reference.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::Result;
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{Job, Source, SourceResolver};
use crate::pipeline::diagnostic::{Diagnostic, YamlPath};
use crate::pipeline::reference::Arm;
use crate::pipeline::{self, Pipeline, Stage, schema};
use crate::services::endpoint::Endpoint;
use crate::store::Hash;

/// Marks a parameter that is left out of the key: `#[schemars(extend("x-execution-only" = true))]`.
pub const EXECUTION_ONLY: &str = "x-execution-only";

pub trait Operator: Send + Sync {
    fn spec() -> OperatorSpec
    where
        Self: Sized;

    /// Outputs that depend on the parameters, in place of those of the `Spec`.
    fn outputs(&self) -> Option<Vec<OutputPort>> {
        None
    }

    /// Reports what the parameters' types cannot. It must download nothing.
    fn check(&self, _checker: &mut ParamChecker) {}

    fn uses_seed(&self) -> bool {
        false
    }

    /// Whether it takes only a moment although it has a model or an index as an input.
    fn is_trivial(&self) -> bool {
        false
    }

    /// An input, and the metric of the stages behind it that `run` reads. Its values count in the key.
    fn reads_metric(&self) -> Option<(&'static str, &str)> {
        None
    }

    /// The service that it, or whatever uses its output, sends rows to. Its `id` counts in the key.
    fn endpoint(&self) -> Option<Endpoint> {
        None
    }

    /// Every file that `run` reads, other than its inputs.
    fn sources(&self, _finder: &SourceResolver) -> Result<Vec<Source>> {
        Ok(vec![])
    }

    fn run(&self, job: &mut Job) -> Result<()>;
}

pub struct OperatorSpec {
    pub name: &'static str,
    /// Raise it whenever the same parameters and inputs would give another result, or a default changes.
    pub version: u32,
    pub inputs: Vec<InputPort>,
    /// The first is the main one.
    pub outputs: Vec<OutputPort>,
    /// Whether it takes all the arms of its inputs at once. It can then see their names, which count in the key.
    pub gathers: bool,
}

impl OperatorSpec {
    pub fn new(
        name: &'static str,
        inputs: impl Into<Vec<InputPort>>,
        outputs: impl Into<Vec<OutputPort>>,
    ) -> Self {
        Self { name, version: 1, inputs: inputs.into(), outputs: outputs.into(), gathers: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArtifactKind(pub &'static str);

impl ArtifactKind {
    pub const TABLE: Self = Self("table");
    /// For an output that hands on what the first input got.
    pub const AS_GIVEN: Self = Self("the kind of the first input");

    pub const fn input(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: Arity::One }
    }

    pub const fn optional(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: Arity::Optional }
    }

    pub const fn list(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: Arity::List }
    }

    pub fn output(self, name: impl Into<Cow<'static, str>>) -> OutputPort {
        OutputPort { name: name.into(), kind: self, is_summary: false }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    One,
    Optional,
    List,
}

#[derive(Clone, Copy)]
pub struct InputPort {
    pub name: &'static str,
    pub kind: ArtifactKind,
    pub other_kinds: &'static [ArtifactKind],
    pub arity: Arity,
}

impl InputPort {
    pub const fn or(self, other_kinds: &'static [ArtifactKind]) -> Self {
        Self { other_kinds, ..self }
    }

    pub fn accepts(&self, kind: ArtifactKind) -> bool {
        self.kind == kind || self.other_kinds.contains(&kind)
    }

    /// Such as `model or remote model`.
    pub fn kinds(&self) -> String {
        Vec::from_iter([self.kind].iter().chain(self.other_kinds).map(|kind| kind.0)).join(" or ")
    }
}

#[derive(Clone)]
pub struct OutputPort {
    pub name: Cow<'static, str>,
    pub kind: ArtifactKind,
    /// A short table that is worth printing at the end of a run.
    pub is_summary: bool,
}

/// The operator, and its parameters with every default spelt out.
type Parsed = (Box<dyn Operator>, Value);

/// An operator as the registry holds it.
pub struct OperatorDefinition {
    pub spec: OperatorSpec,
    schema: (OnceLock<Value>, fn() -> Value),
    parse: fn(&Value, Value, &YamlPath, &mut Vec<Diagnostic>) -> Option<Parsed>,
}

impl OperatorDefinition {
    pub fn of<T: Operator + Serialize + DeserializeOwned + JsonSchema + 'static>() -> Self {
        Self {
            spec: T::spec(),
            schema: (OnceLock::new(), schema::schema_of::<T>),
            parse: |schema, with, place, mistakes| {
                let operator: T = pipeline::convert(schema, with, place, mistakes)?;
                let parameters = serde_json::to_value(&operator)
                    .map_err(|error| mistakes.push(place.wrong_key(error.to_string())));
                Some((Box::new(operator), parameters.ok()?))
            },
        }
    }

    pub fn schema(&self) -> &Value {
        self.schema.0.get_or_init(self.schema.1)
    }

    /// Those of `parameters` that are given and are not in the key. For a stage with sources, they say where those are.
    pub fn unkeyed<'a>(
        &self,
        parameters: &'a Value,
    ) -> impl Iterator<Item = (&'a String, &'a Value)> {
        parameters.as_object().into_iter().flatten().filter(|(name, value)| {
            let described = &self.schema()["properties"][name];
            described.get(EXECUTION_ONLY).is_some() && described["default"] != **value
        })
    }

    /// Stands for the way that a stage names its sources, and gives away no path or secret.
    pub fn location(&self, parameters: &Value) -> Hash {
        let sorted = BTreeMap::from_iter(self.unkeyed(parameters));
        Hash::of_parts(
            sorted.into_iter().flat_map(|(name, value)| [name.clone(), value.to_string()]),
        )
    }

    pub fn parse(
        &self,
        with: Value,
        place: &YamlPath,
        mistakes: &mut Vec<Diagnostic>,
    ) -> Option<Parsed> {
        (self.parse)(self.schema(), with, place, mistakes)
    }
}

/// What an operator checks its parameters with.
pub struct ParamChecker<'a> {
    pub(super) pipeline: &'a Pipeline,
    pub(super) stage: &'a Stage,
    pub(super) mistakes: &'a mut Vec<Diagnostic>,
    /// False where a lock file or a submitting run has said what the stage's sources are.
    pub needs_files: bool,
}

impl ParamChecker<'_> {
    /// How many stages feed `input`.
    pub fn connected(&self, input: &str) -> usize {
        self.stage.inputs.get(input).map_or(0, Vec::len)
    }

    /// For each stage that feeds `input`, the axes that are gathered from it. `None` after a mistake there.
    pub fn axes(&self, input: &str) -> Option<Vec<Vec<String>>> {
        let axes = |arm: &Arm| arm.0.iter().map(|setting| setting.axis.clone()).collect();
        self.stage.inputs.get(input)?.iter().map(|link| Some(axes(&link.arms.first()?.1))).collect()
    }

    /// A mistake in what feeds `input`.
    pub fn fail_input(&mut self, input: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.mistakes.push(self.stage.place.join("inputs").join(input).mistake(message).hint(hint));
    }

    /// The path that `parameter` spells as `text`.
    pub fn path(&self, parameter: &str, text: &str) -> PathBuf {
        super::sources::resolve(self.pipeline, self.stage, parameter, text)
    }

    /// `parameter` is a key under `with`, or several joined by dots.
    pub fn fail(&mut self, parameter: &str, message: impl Into<String>, hint: impl Into<String>) {
        let place = parameter
            .split('.')
            .fold(self.stage.place.join("with"), |place, step| place.join(step));
        self.mistakes.push(place.mistake(message).hint(hint));
    }
}
