//! Checks a value against the JSON Schema of the struct that it will be deserialised into.
//!
//! serde alone would stop at the first error, and describe it in Rust's terms. The check also makes
//! two coercions: a float such as `2e3` becomes an integer, and a single item becomes a list of one.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use crate::table::cell;
use crate::text::{shorten, suggest};

/// Returns the schema of `T`, with its subschemas inlined and with unknown keys forbidden.
pub fn schema_of<T: JsonSchema>() -> Value {
    // serde's `deny_unknown_fields` would do this, but it does not work with `flatten`.
    let forbid_unknown_keys = RecursiveTransform(|schema: &mut Schema| {
        if schema.get("properties").is_some() {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    });
    let settings = SchemaSettings::default()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(forbid_unknown_keys);
    settings.into_generator().into_root_schema_for::<T>().into()
}

/// Checks `value`, which is at `path`, against `schema`, and deserialises it if it passes.
pub fn check_and_deserialize<T: DeserializeOwned>(
    schema: &Value,
    mut value: Value,
    path: &YamlPath,
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<T> {
    let errors_before = diagnostics.len();
    check(schema, &mut value, path, diagnostics);
    if diagnostics.len() > errors_before {
        return None;
    }
    match serde_json::from_value(value) {
        Ok(deserialized) => Some(deserialized),
        Err(error) => {
            diagnostics.push(path.key_error(error.to_string()));
            None
        }
    }
}

/// Coerces `value` in place, and reports each way in which it breaks `schema`.
fn check(schema: &Value, value: &mut Value, path: &YamlPath, diagnostics: &mut Vec<Diagnostic>) {
    let mut alternatives = alternatives_of(schema);
    coerce(&alternatives, value);
    alternatives.retain(|alternative| accepts_type(alternative, value));
    let Some(matched) = alternatives.first() else {
        diagnostics.push(type_error(schema, value, path));
        return;
    };
    let allowed: Vec<&Value> = alternatives.iter().copied().flat_map(enum_values).collect();
    if !allowed.is_empty() && !allowed.contains(&&*value) {
        diagnostics.push(enum_error(schema, &allowed, value, path));
        return;
    }
    if let Some(requirement) = violated_bound(matched, value) {
        diagnostics.push(path.value_error(format!("{} must {requirement}", path.subject())));
    }
    match value {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                check(&matched["items"], item, &path.join(index), diagnostics);
            }
        }
        Value::Object(map) => check_map(matched, map, path, diagnostics),
        _ => {}
    }
}

/// Turns a whole float into an integer, and wraps a value in a list if only a list would fit.
fn coerce(alternatives: &[&Value], value: &mut Value) {
    if value.is_f64()
        && let Some(number) = value.as_f64()
        && number.fract() == 0.0
        && number.abs() < 1e15
    {
        *value = (number as i64).into();
    }
    let fits = alternatives.iter().any(|alternative| accepts_type(alternative, value));
    let takes_list = || alternatives.iter().any(|schema| type_names(schema).contains(&"array"));
    if !fits && !value.is_null() && takes_list() {
        *value = Value::Array(vec![value.take()]);
    }
}

fn type_error(schema: &Value, value: &Value, path: &YamlPath) -> Diagnostic {
    let expected = describe(schema);
    let actual = describe_value(value);
    let diagnostic =
        path.value_error(format!("{} must be {expected}, not {actual}", path.subject()));
    let takes_any_text = alternatives_of(schema).into_iter().any(|alternative| {
        type_names(alternative).contains(&"string") && enum_values(alternative).is_empty()
    });
    if takes_any_text && (value.is_number() || value.is_boolean()) {
        diagnostic.hint("put it in quotes")
    } else if !schema["default"].is_null() {
        diagnostic.hint(format!("its default is {}", schema["default"]))
    } else {
        diagnostic
    }
}

fn enum_error(schema: &Value, allowed: &[&Value], value: &Value, path: &YamlPath) -> Diagnostic {
    let hint = if value.is_string() {
        let choices = allowed.iter().filter(|choice| !choice.is_null());
        suggest(&cell::display(value), choices.map(|choice| cell::display(choice)))
    } else {
        format!("it must be {}", describe(schema))
    };
    path.value_error(format!("{} cannot be {}", path.subject(), describe_value(value))).hint(hint)
}

/// Checks each entry of a map, and reports unknown and missing keys.
fn check_map(
    schema: &Value,
    map: &mut Map<String, Value>,
    path: &YamlPath,
    diagnostics: &mut Vec<Diagnostic>,
) {
    let properties = &schema["properties"];
    let mut suggestions = vec![];
    for (key, value) in map.iter_mut() {
        match properties.get(key).unwrap_or(&schema["additionalProperties"]) {
            Value::Bool(false) => {
                let suggestion = suggest(key, keys_of(properties));
                let message = format!("`{key}` is not known here");
                diagnostics.push(path.join(key).key_error(message).hint(&suggestion));
                suggestions.push(suggestion);
            }
            property => check(property, value, &path.join(key), diagnostics),
        }
    }
    for required in schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        // A key that a "did you mean" has already named is not also reported as missing.
        let is_misspelt = suggestions.contains(&suggest(required, [required]));
        if !map.contains_key(required) && !is_misspelt {
            let hint = format!("add `{required}:` with {}", describe(&properties[required]));
            diagnostics.push(path.key_error(format!("`{required}` is missing")).hint(hint));
        }
    }
}

/// Returns the first limit on range or length that `value` breaks, in words that can follow "must".
fn violated_bound(schema: &Value, value: &Value) -> Option<String> {
    let length = match value {
        Value::Number(_) => return violated_range(schema, value),
        Value::Array(items) => items.len() as f64,
        Value::Object(map) => map.len() as f64,
        Value::String(text) => text.chars().count() as f64,
        Value::Null | Value::Bool(_) => return None,
    };
    if let Some(max) = schema["maxItems"].as_f64().filter(|&max| length > max) {
        return Some(format!("have at most {max} items"));
    }
    let min = ["minItems", "minProperties", "minLength"]
        .into_iter()
        .find_map(|keyword| schema[keyword].as_f64().filter(|&min| length < min))?;
    Some(if min > 1.0 { format!("have at least {min} items") } else { "not be empty".to_owned() })
}

fn violated_range(schema: &Value, value: &Value) -> Option<String> {
    let number = value.as_f64()?;
    let bound = |keyword: &str| schema[keyword].as_f64();
    let range = if let Some(min) = bound("minimum").filter(|&min| number < min) {
        format!("at least {min}")
    } else if let Some(min) = bound("exclusiveMinimum").filter(|&min| number <= min) {
        format!("more than {min}")
    } else if let Some(max) = bound("maximum").filter(|&max| number > max) {
        format!("at most {max}")
    } else {
        let max = bound("exclusiveMaximum").filter(|&max| number >= max)?;
        format!("less than {max}")
    };
    Some(format!("be {range}, not {value}"))
}

/// Returns the keys of a map, and none for any other value.
pub(super) fn keys_of(value: &Value) -> impl Iterator<Item = &String> {
    value.as_object().into_iter().flat_map(Map::keys)
}

/// Flattens nested `anyOf` and `oneOf`. A schema that has neither is its own only alternative.
fn alternatives_of(schema: &Value) -> Vec<&Value> {
    match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        Some(alternatives) => alternatives.iter().flat_map(alternatives_of).collect(),
        None => vec![schema],
    }
}

/// Returns the alternative of `schema`, or of its items, that is a struct with named keys.
pub fn nested_struct(schema: &Value) -> Option<&Value> {
    let schema = schema.get("items").unwrap_or(schema);
    alternatives_of(schema).into_iter().find(|alternative| alternative.get("properties").is_some())
}

/// Returns the names under `type`, which holds either one name or a list of them.
fn type_names(schema: &Value) -> Vec<&str> {
    let names = &schema["type"];
    let names = names.as_array().map_or(std::slice::from_ref(names), Vec::as_slice);
    names.iter().filter_map(Value::as_str).collect()
}

/// Returns the values that `enum` and `const` allow, and none if the schema has neither.
fn enum_values(schema: &Value) -> Vec<&Value> {
    schema["enum"].as_array().into_iter().flatten().chain(schema.get("const")).collect()
}

fn accepts_type(schema: &Value, value: &Value) -> bool {
    let accepted = type_names(schema);
    let actual: &[&str] = match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(number) if number.is_f64() => &["number"],
        Value::Number(_) => &["number", "integer"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    };
    accepted.is_empty() || actual.iter().any(|name| accepted.contains(name))
}

/// Describes what a schema accepts, as in "a whole number or text".
pub fn describe(schema: &Value) -> String {
    let mut phrases: Vec<String> = vec![];
    for alternative in alternatives_of(schema) {
        let mut choices = enum_values(alternative);
        choices.retain(|choice| !choice.is_null());
        if choices.is_empty() {
            let types = type_names(alternative).into_iter().filter_map(describe_type);
            phrases.extend(types.map(str::to_owned));
        } else {
            phrases.extend(choices.iter().map(|choice| format!("`{}`", cell::display(choice))));
        }
    }
    match phrases.as_slice() {
        [] => "a value".to_owned(),
        [only] => only.clone(),
        [rest @ .., last] => format!("{} or {last}", rest.join(", ")),
    }
}

fn describe_type(type_name: &str) -> Option<&'static str> {
    match type_name {
        "boolean" => Some("true or false"),
        "integer" => Some("a whole number"),
        "number" => Some("a number"),
        "string" => Some("text"),
        "array" => Some("a list"),
        "object" => Some("a map"),
        _ => None,
    }
}

/// Describes a value briefly enough for a message.
fn describe_value(value: &Value) -> String {
    match value {
        Value::Null => "empty".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a map".to_owned(),
        scalar => shorten(&scalar.to_string(), 40),
    }
}
