//! Checking a value against the JSON Schema of the struct that it will become. serde would stop at
//! the first mistake, and describe it in Rust's terms.
//!
//! Two liberties are taken: `2e3` is a whole number, and one item stands for a list of it.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use crate::table::cell;
use crate::text::{shorten, suggest};

pub fn schema_of<T: JsonSchema>() -> Value {
    // Here, and not with serde's `deny_unknown_fields`, which does not work with `flatten`.
    let closed = RecursiveTransform(|schema: &mut Schema| {
        if schema.get("properties").is_some() {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    });
    let settings = SchemaSettings::default()
        .with(|settings| settings.inline_subschemas = true)
        .with_transform(closed);
    settings.into_generator().into_root_schema_for::<T>().into()
}

pub fn check(schema: &Value, value: &mut Value, place: &YamlPath, mistakes: &mut Vec<Diagnostic>) {
    let forms = forms(schema);
    let fitting = |value: &Value| {
        forms.iter().copied().filter(|form| has_type(form, value)).collect::<Vec<_>>()
    };
    if let Some(whole) = value
        .as_f64()
        .filter(|number| value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15)
    {
        *value = (whole as i64).into();
    }
    if fitting(value).is_empty()
        && !value.is_null()
        && forms.iter().any(|form| types(form).contains(&"array"))
    {
        *value = Value::Array(vec![value.take()]);
    }
    let fitting = fitting(value);
    let Some(form) = fitting.first() else {
        let mistake = place.mistake(format!(
            "{} must be {}, not {}",
            place.subject(),
            describe(schema),
            sketch(value)
        ));
        let wants_text =
            forms.iter().any(|form| types(form).contains(&"string") && choices(form).is_empty());
        return mistakes.push(if wants_text && (value.is_number() || value.is_boolean()) {
            mistake.hint("put it in quotes")
        } else if !schema["default"].is_null() {
            mistake.hint(format!("its default is {}", schema["default"]))
        } else {
            mistake
        });
    };
    let choices: Vec<&Value> = fitting.iter().flat_map(|form| choices(form)).collect();
    if !choices.is_empty() && !choices.contains(&&*value) {
        let mistake = place.mistake(format!("{} cannot be {}", place.subject(), sketch(value)));
        let names =
            choices.iter().filter(|choice| !choice.is_null()).map(|choice| cell::display(choice));
        let hint = if value.is_string() {
            suggest(&cell::display(value), names)
        } else {
            format!("it must be {}", describe(schema))
        };
        return mistakes.push(mistake.hint(hint));
    }
    mistakes.extend(
        broken_bound(form, value)
            .map(|bound| place.mistake(format!("{} must {bound}", place.subject()))),
    );
    match value {
        Value::Array(items) => items
            .iter_mut()
            .enumerate()
            .for_each(|(index, item)| check(&form["items"], item, &place.join(index), mistakes)),
        Value::Object(map) => check_map(form, map, place, mistakes),
        _ => {}
    }
}

fn check_map(
    form: &Value,
    map: &mut Map<String, Value>,
    place: &YamlPath,
    mistakes: &mut Vec<Diagnostic>,
) {
    let known: Vec<&String> =
        form["properties"].as_object().into_iter().flat_map(Map::keys).collect();
    let mut hints = vec![];
    for (key, value) in map.iter_mut() {
        match form["properties"].get(key).unwrap_or(&form["additionalProperties"]) {
            Value::Bool(false) => {
                hints.push(suggest(key, &known));
                mistakes.push(
                    place
                        .join(key)
                        .wrong_key(format!("`{key}` is not known here"))
                        .hint(&hints[hints.len() - 1]),
                );
            }
            schema => check(schema, value, &place.join(key), mistakes),
        }
    }
    for required in form["required"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        let is_misspelt = hints.contains(&suggest(required, [required]));
        if !map.contains_key(required) && !is_misspelt {
            let hint =
                format!("add `{required}:` with {}", describe(&form["properties"][required]));
            mistakes.push(place.wrong_key(format!("`{required}` is missing")).hint(hint));
        }
    }
}

fn broken_bound(form: &Value, value: &Value) -> Option<String> {
    let length = value
        .as_array()
        .map(Vec::len)
        .or(value.as_object().map(Map::len))
        .or(value.as_str().map(|text| text.chars().count()));
    let (number, length) = (value.as_f64(), length.map(|length| length as f64));
    let breaks = |bound: &str, actual: Option<f64>, test: fn(&f64, &f64) -> bool| {
        form[bound].as_f64().filter(|bound| actual.is_some_and(|actual| test(&actual, bound)))
    };
    let ranges = [
        ("minimum", f64::lt as fn(&_, &_) -> _, "at least"),
        ("exclusiveMinimum", f64::le, "more than"),
        ("maximum", f64::gt, "at most"),
        ("exclusiveMaximum", f64::ge, "less than"),
    ];
    let range = ranges.into_iter().find_map(|(bound, test, words)| {
        Some(format!("be {words} {}, not {value}", breaks(bound, number, test)?))
    });
    let short = ["minItems", "minProperties", "minLength"]
        .into_iter()
        .find_map(|bound| breaks(bound, length, f64::lt));
    let long = breaks("maxItems", length, f64::gt).map(|most| format!("have at most {most} items"));
    range.or(long).or(short.map(|least| {
        if least > 1.0 { format!("have at least {least} items") } else { "not be empty".to_owned() }
    }))
}

/// The alternatives of a schema.
fn forms(schema: &Value) -> Vec<&Value> {
    match schema["anyOf"].as_array().or(schema["oneOf"].as_array()) {
        Some(alternatives) => alternatives.iter().flat_map(forms).collect(),
        None => vec![schema],
    }
}

/// The map among a schema's alternatives, or among those of its items.
pub fn nested(schema: &Value) -> Option<&Value> {
    let schema = schema.get("items").unwrap_or(schema);
    forms(schema).into_iter().find(|form| form.get("properties").is_some())
}

fn types(form: &Value) -> Vec<&str> {
    form["type"]
        .as_array()
        .map_or(std::slice::from_ref(&form["type"]), Vec::as_slice)
        .iter()
        .filter_map(Value::as_str)
        .collect()
}

fn choices(form: &Value) -> Vec<&Value> {
    form["enum"].as_array().into_iter().flatten().chain(form.get("const")).collect()
}

fn has_type(form: &Value, value: &Value) -> bool {
    let types = types(form);
    let own: &[&str] = match value {
        Value::Null => &["null"],
        Value::Bool(_) => &["boolean"],
        Value::Number(number) if number.is_f64() => &["number"],
        Value::Number(_) => &["number", "integer"],
        Value::String(_) => &["string"],
        Value::Array(_) => &["array"],
        Value::Object(_) => &["object"],
    };
    types.is_empty() || own.iter().any(|name| types.contains(name))
}

/// What a schema accepts, in words.
pub fn describe(schema: &Value) -> String {
    let words = |form: &Value| -> Vec<String> {
        let choices = choices(form).into_iter().filter(|choice| !choice.is_null());
        let choices: Vec<String> =
            choices.map(|choice| format!("`{}`", cell::display(choice))).collect();
        let names = types(form).into_iter().filter_map(|name| match name {
            "boolean" => Some("true or false"),
            "integer" => Some("a whole number"),
            "number" => Some("a number"),
            "string" => Some("text"),
            "array" => Some("a list"),
            "object" => Some("a map"),
            _ => None,
        });
        if choices.is_empty() { names.map(str::to_owned).collect() } else { choices }
    };
    match forms(schema).into_iter().flat_map(words).collect::<Vec<_>>().as_slice() {
        [] => "a value".to_owned(),
        [one] => one.clone(),
        [rest @ .., last] => format!("{} or {last}", rest.join(", ")),
    }
}

fn sketch(value: &Value) -> String {
    match value {
        Value::Null => "empty".to_owned(),
        Value::Array(_) => "a list".to_owned(),
        Value::Object(_) => "a map".to_owned(),
        other => shorten(&other.to_string(), 40),
    }
}
