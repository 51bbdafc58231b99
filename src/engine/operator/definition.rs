//! An operator with its type erased, so that one registry can hold all operators.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::Operator;
use super::spec::OperatorSpec;
use crate::pipeline::diagnostic::{Diagnostic, YamlPath};
use crate::pipeline::{self, schema};
use crate::store::Hash;

/// The schema attribute of a parameter that cannot affect the result, and is left out of the key:
/// `#[schemars(extend("x-execution-only" = true))]`.
pub const EXECUTION_ONLY: &str = "x-execution-only";

/// An entry of the registry: an operator's signature, the schema of its parameters, and their parser.
pub struct RegisteredOperator {
    pub spec: OperatorSpec,
    schema: LazyLock<Value>,
    parser: fn(&Value, Value, &YamlPath, &mut Vec<Diagnostic>) -> Option<ParsedOperator>,
}

/// An operator that was built from a stage's `with`.
pub struct ParsedOperator {
    pub operator: Box<dyn Operator>,
    /// The operator's parameters, with every default filled in.
    pub parameters: Value,
}

impl RegisteredOperator {
    pub fn of<T: Operator + Serialize + DeserializeOwned + JsonSchema + 'static>() -> Self {
        Self { spec: T::spec(), schema: LazyLock::new(schema::schema_of::<T>), parser: parse::<T> }
    }

    /// Returns the JSON Schema of the operator's parameters.
    pub fn schema(&self) -> &Value {
        &self.schema
    }

    /// Builds the operator from a stage's `with`, or adds to `diagnostics` why it cannot.
    pub fn parse(
        &self,
        with: Value,
        yaml_path: &YamlPath,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<ParsedOperator> {
        (self.parser)(self.schema(), with, yaml_path, diagnostics)
    }

    /// Returns the execution-only parameters that differ from their defaults. In a stage that has
    /// sources, these say where the sources are.
    pub fn execution_only_parameters<'a>(
        &self,
        parameters: &'a Value,
    ) -> impl Iterator<Item = (&'a String, &'a Value)> {
        parameters.as_object().into_iter().flatten().filter(|(name, value)| {
            let property = &self.schema()["properties"][name];
            property.get(EXECUTION_ONLY).is_some() && property["default"] != **value
        })
    }

    /// Hashes the parameters that say where a stage's sources are, and its `commands`, whose
    /// arguments may be sources. A lock file can then tell that they changed, without holding a
    /// path or a secret.
    pub fn location_hash(&self, parameters: &Value, commands: &[Vec<String>]) -> Hash {
        let sorted: BTreeMap<_, _> = self.execution_only_parameters(parameters).collect();
        let settings =
            sorted.into_iter().flat_map(|(name, value)| [name.clone(), value.to_string()]);
        Hash::of_parts(settings.chain(commands.iter().flatten().cloned()))
    }
}

fn parse<T: Operator + Serialize + DeserializeOwned + 'static>(
    schema: &Value,
    with: Value,
    yaml_path: &YamlPath,
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<ParsedOperator> {
    let operator: T = pipeline::check_and_deserialize(schema, with, yaml_path, diagnostics)?;
    match serde_json::to_value(&operator) {
        Ok(parameters) => Some(ParsedOperator { operator: Box::new(operator), parameters }),
        Err(error) => {
            diagnostics.push(yaml_path.key_error(error.to_string()));
            None
        }
    }
}
