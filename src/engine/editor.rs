//! The JSON Schema of a whole pipeline file, with which an editor completes and checks one.
//!
//! It accepts whatever `check` might: it cannot know what a `${name}` stands for, or what another file adds.

use serde_json::{Map, Value, json};

use super::OperatorDefinition;
use crate::pipeline::schema::schema_of;
use crate::pipeline::written;

pub fn editor_schema(registry: &[OperatorDefinition]) -> Value {
    let mut stage = loosened(schema_of::<written::Stage>());
    let described = |one: &OperatorDefinition| one.schema()["description"].clone();
    let names =
        registry.iter().map(|one| json!({"const": one.spec.name, "description": described(one)}));
    stage["properties"]["op"] =
        json!({"description": "The operator.", "anyOf": Vec::from_iter(names)});
    stage["allOf"] = registry.iter().map(operator).collect();

    let mut file = schema_of::<written::File>();
    file["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    file["title"] = "A tunegraph pipeline".into();
    file["patternProperties"] = json!({"^x-": true});
    file["properties"]["stages"]["additionalProperties"] =
        json!({"anyOf": [stage, {"type": "null"}]});
    file["definitions"] = json!({"deferred": {"type": ["string", "null"], "pattern": "\\$\\{"}});
    file["if"] = json!({"required": ["extends"]});
    file["else"] = json!({"required": ["stages"], "properties": {"stages": {"additionalProperties": {"required": ["op"]}}}});
    file
}

/// What a stage with this operator may hold.
fn operator(definition: &OperatorDefinition) -> Value {
    let inputs = definition
        .spec
        .inputs
        .iter()
        .map(|input| (input.name.to_owned(), json!({"description": input.kinds()})));
    json!({
        "if": {"properties": {"op": {"const": definition.spec.name}}, "required": ["op"]},
        "then": {"properties": {
            "inputs": {"properties": Map::from_iter(inputs), "additionalProperties": false},
            "with": or_deferred(definition.schema().clone()),
        }},
    })
}

/// Lets a `${name}` or a null stand for the value, and one item for a list of it.
fn or_deferred(schema: Value) -> Value {
    if !schema.is_object() {
        return schema;
    }
    let schema = loosened(schema);
    let notes = ["description", "default"]
        .into_iter()
        .filter_map(|key| Some((key.to_owned(), schema.get(key)?.clone())));
    let mut either = Map::from_iter(notes);
    let forms =
        schema.get("items").cloned().into_iter().chain([json!({"$ref": "#/definitions/deferred"})]);
    either.insert("anyOf".to_owned(), [schema].into_iter().chain(forms).collect());
    either.into()
}

fn loosened(schema: Value) -> Value {
    let Value::Object(mut schema) = schema else { return schema };
    schema.retain(|key, _| !["$schema", "title", "required", "format"].contains(&key.as_str()));
    for (key, value) in &mut schema {
        match (key.as_str(), value) {
            ("properties", Value::Object(all)) => {
                all.values_mut().for_each(|one| *one = or_deferred(one.take()))
            }
            ("anyOf" | "oneOf", Value::Array(all)) => {
                all.iter_mut().for_each(|one| *one = loosened(one.take()))
            }
            ("items" | "additionalProperties", one) => *one = or_deferred(one.take()),
            _ => {}
        }
    }
    schema.into()
}
