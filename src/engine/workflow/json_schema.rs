//! The JSON Schema of a whole pipeline file, which editors use for completion and validation.
//!
//! The schema accepts everything that `tunegraph check` might accept. It cannot know what a
//! `${name}` stands for, or what an extended file adds.

use serde_json::{Map, Value, json};

use crate::engine::operator::RegisteredOperator;
use crate::pipeline::schema::schema_of;
use crate::pipeline::syntax;

/// Builds the schema of a pipeline file that may use the operators in `registry`.
pub fn editor_schema(registry: &[RegisteredOperator]) -> Value {
    let mut stage = loosen(schema_of::<syntax::StageYaml>());
    let operator_names: Vec<Value> = registry
        .iter()
        .map(|definition| {
            let description = &definition.schema()["description"];
            json!({"const": definition.spec.name, "description": description})
        })
        .collect();
    stage["properties"]["op"] = json!({"description": "The operator.", "anyOf": operator_names});
    stage["allOf"] = registry.iter().map(operator_rule).collect();

    let mut file = schema_of::<syntax::PipelineYaml>();
    file["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    file["title"] = "A tunegraph pipeline".into();
    file["patternProperties"] = json!({"^x-": true});
    file["properties"]["stages"]["additionalProperties"] =
        json!({"anyOf": [stage, {"type": "null"}]});
    file["definitions"] = json!({"deferred": {"type": ["string", "null"], "pattern": "\\$\\{"}});
    // A file that extends another may inherit its stages and their operators.
    file["if"] = json!({"required": ["extends"]});
    file["else"] = json!({
        "required": ["stages"],
        "properties": {"stages": {"additionalProperties": {"required": ["op"]}}},
    });
    file
}

/// Returns the rule for the `inputs` and `with` of a stage that uses this operator.
fn operator_rule(definition: &RegisteredOperator) -> Value {
    let ports = definition.spec.inputs.iter();
    let inputs: Map<String, Value> = ports
        .map(|port| (port.name.to_owned(), json!({"description": port.describe_kinds()})))
        .collect();
    json!({
        "if": {"properties": {"op": {"const": definition.spec.name}}, "required": ["op"]},
        "then": {"properties": {
            "inputs": {"properties": inputs, "additionalProperties": false},
            "with": allow_deferred(definition.schema().clone()),
        }},
    })
}

/// Widens a schema, so that a `${name}` or a null may stand for the value, and one item for a list.
fn allow_deferred(schema: Value) -> Value {
    if !schema.is_object() {
        return schema;
    }
    let schema = loosen(schema);
    let mut widened: Map<String, Value> = ["description", "default"]
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), schema.get(key)?.clone())))
        .collect();
    let single_item = schema.get("items").cloned();
    let mut alternatives = vec![schema];
    alternatives.extend(single_item);
    alternatives.push(json!({"$ref": "#/definitions/deferred"}));
    widened.insert("anyOf".to_owned(), alternatives.into());
    widened.into()
}

/// Makes every property of a schema optional, and lets every value inside it be deferred.
fn loosen(schema: Value) -> Value {
    let Value::Object(mut schema) = schema else { return schema };
    schema.retain(|key, _| !["$schema", "title", "required", "format"].contains(&key.as_str()));
    for (key, value) in &mut schema {
        match (key.as_str(), value) {
            ("properties", Value::Object(properties)) => {
                for property in properties.values_mut() {
                    *property = allow_deferred(property.take());
                }
            }
            ("anyOf" | "oneOf", Value::Array(alternatives)) => {
                for alternative in alternatives {
                    *alternative = loosen(alternative.take());
                }
            }
            ("items" | "additionalProperties", inner) => *inner = allow_deferred(inner.take()),
            _ => {}
        }
    }
    schema.into()
}
