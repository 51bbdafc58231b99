//! These tests check that each operator's cache key covers its parameters, and is stable.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::REGISTRY;
use crate::engine::{
    EXECUTION_ONLY, InputArity, KeyInputs, RegisteredOperator, Workflow, earlier_keys,
};
use crate::pipeline::layers::{FileLayers, read_text};
use crate::pipeline::schema;
use crate::store::Hash;

/// Returns what the cache key of a stage with the parameters `with` is made of, and the operator's
/// version in it, or `None` if the parameters are rejected.
fn key_inputs(
    definition: &RegisteredOperator,
    with: &Value,
    extra_inputs: &[&str],
) -> Option<(KeyInputs, u32)> {
    let optional_inputs = [&["fallback", "index", "evaluator"], extra_inputs].concat();
    // Each input is fed by the stage below that is named after the input's kind.
    let inputs: Value = (definition.spec.inputs.iter())
        .filter(|input| {
            input.arity != InputArity::Optional || optional_inputs.contains(&input.name)
        })
        .map(|input| (input.name, input.kind.0))
        .collect();
    let stages = json!({
        "tested": {"op": definition.spec.name, "inputs": inputs, "with": with},
        "table": {"op": "countdown.generate", "matrix": {"x": [1, 2]}, "seed": "${x}"},
        "index": {"op": "search.index", "inputs": {"data": "table"}},
        "model": {"op": "model.load", "with": {"source": "owner/name"}},
    });
    let (layers, _) =
        FileLayers::read(Path::new("p.yaml"), json!({"stages": stages}).to_string(), &read_text);
    let workflow = Workflow::new(layers.into(), &[], &REGISTRY, &|_, _| false).ok()?;
    let stage = &workflow.stages[0];
    Some((KeyInputs::new(stage, &[], |_| Hash::of_parts(["content"])), stage.version()))
}

/// Returns the fewest parameters that the operator accepts.
fn minimal_parameters(definition: &RegisteredOperator) -> Value {
    match definition.spec.name {
        "data.command" => json!({"run": ["cat"]}),
        "data.filter" => json!({"where": "a"}),
        "data.split" => json!({"parts": {"a": 1}}),
        "data.format" => json!({"from": "alpaca"}),
        "model.load" => json!({"source": "owner/name"}),
        "model.remote" => json!({"model": "m", "url": "http://localhost:1"}),
        "select.best" => json!({"metric": "rows"}),
        "eval.strategies" => json!({"strategies": {"use": "confidence"}}),
        _ => json!({}),
    }
}

/// Returns graders that between them accept every setting.
fn example_graders() -> [Value; 8] {
    [
        json!({"use": "match", "answer_column": "other"}),
        json!({"use": "exact", "answer_column": "other"}),
        json!({"use": "number", "answer_column": "other"}),
        json!({"use": "regex", "pattern": "a"}),
        json!({"use": "json"}),
        json!({"use": "expression", "score": "1"}),
        json!({"use": "command", "run": ["cat"]}),
        json!({"use": "judge"}),
    ]
}

/// Returns values of many types, so that every parameter accepts one that is not its default.
fn candidate_values(property: &Value) -> Vec<Value> {
    let description = schema::describe(property);
    let enum_choices = description.split('`').skip(1).step_by(2).map(Value::from);
    // This URL has the host of `minimal_parameters`, because the host of a remote model is in the key.
    let url = "http://localhost:2/rows.csv";
    let others = json!([
        3, 5, 0.25, true, false, "x", [0.5, 0.6], [3, 4], {"x": 1}, {"x": "y"}, {"use": "rerank"},
        {"wrong": 0}, {"rank": 2}, ["x", "y"], {"samples": 2}, "TUNEGRAPH_KEY_X", url,
        "Cargo.toml", "/x", "json", "2025-01-31",
    ]);
    enum_choices.chain(others.as_array().unwrap().clone()).collect()
}

/// A set of `with` blocks that differ from a base block in just one parameter.
struct ParameterVariants {
    /// The parameter's name, with dots if it is nested.
    name: String,
    is_in_key: bool,
    with_blocks: Vec<Value>,
}

/// Returns the variants of `base` for each parameter in `schema`, including the nested ones.
fn parameter_variants(schema: &Value, base: &Value) -> Vec<ParameterVariants> {
    let mut variants = vec![];
    for (name, property) in schema["properties"].as_object().unwrap() {
        let set_in_base = |value: Value| {
            let mut with = base.clone();
            with[name] = value;
            with
        };
        variants.push(ParameterVariants {
            name: name.clone(),
            is_in_key: property.get(EXECUTION_ONLY).is_none(),
            with_blocks: candidate_values(property).into_iter().map(set_in_base).collect(),
        });
        let Some(nested_schema) = schema::nested_struct(property) else { continue };
        for nested in parameter_variants(nested_schema, base.get(name).unwrap_or(&json!({}))) {
            variants.push(ParameterVariants {
                name: format!("{name}.{}", nested.name),
                is_in_key: nested.is_in_key,
                with_blocks: nested.with_blocks.into_iter().map(set_in_base).collect(),
            });
        }
    }
    variants
}

/// The effect that one parameter should have on the key, and the effects that it had.
struct KeyEffect {
    is_in_key: bool,
    /// This says, for each value that was accepted, whether the key changed.
    changed: Vec<bool>,
}

#[test]
fn every_parameter_changes_the_key_unless_it_is_execution_only() {
    let mut faults = vec![];
    for definition in REGISTRY.iter() {
        let mut bases = vec![minimal_parameters(definition)];
        if definition.spec.name == "eval.strategies" {
            bases
                .extend(["tree_search", "revise"].map(|name| json!({"strategies": {"use": name}})));
        }
        for parameter in ["grader", "verifier"] {
            if definition.schema()["properties"].get(parameter).is_some() {
                bases.extend(example_graders().map(|grader| json!({parameter: grader})));
            }
        }
        let mut effects: BTreeMap<String, KeyEffect> = BTreeMap::new();
        for base in bases {
            // Some parameters are refused without these inputs.
            let has_judge = base.to_string().contains("judge");
            let inputs: &[&str] = if has_judge { &["judge"] } else { &["validation"] };
            let key_of = |with: &Value| Some(key_inputs(definition, with, inputs)?.0.key());
            let base_key = key_of(&base).unwrap();
            for variants in parameter_variants(definition.schema(), &base) {
                let ParameterVariants { name, is_in_key, with_blocks } = variants;
                let keys = with_blocks.iter().filter_map(key_of);
                let effect =
                    effects.entry(name).or_insert(KeyEffect { is_in_key, changed: vec![] });
                effect.changed.extend(keys.map(|key| key != base_key));
            }
        }
        for (name, KeyEffect { is_in_key, changed }) in effects {
            let name = format!("{name} of {}", definition.spec.name);
            if changed.is_empty() {
                faults.push(format!("nothing was accepted for {name}"));
            } else if changed.contains(&true) != is_in_key {
                faults.push(format!(
                    "{name} should {}change the key",
                    if is_in_key { "" } else { "not " }
                ));
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// A changed key invalidates every cached result of its operator, so a key may change only together
/// with `OperatorSpec::version`.
#[test]
fn each_operators_key_is_what_it_was_when_released() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/keys.json");
    let released: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let mut keys = json!({});
    for definition in REGISTRY.iter() {
        let name = definition.spec.name;
        let (inputs, version) =
            key_inputs(definition, &minimal_parameters(definition), &[]).unwrap();
        keys[format!("{name} version {version}")] = inputs.key().to_string().into();
        // A lock file from an earlier release finds its results by the keys of that release.
        for earlier in earlier_keys(&inputs.facts, name, version) {
            let entry = format!("{name} version {}", earlier.version);
            if released.get(&entry).is_some() {
                keys[entry] = earlier.key.to_string().into();
            }
        }
    }
    let missing_lines: String = (keys.as_object().unwrap().iter())
        .filter(|(name, key)| released[name] != **key)
        .map(|(name, key)| format!("  \"{name}\": {key},\n"))
        .collect();
    assert!(keys == released, "tests/fixtures/keys.json lacks:\n{missing_lines}");
}
