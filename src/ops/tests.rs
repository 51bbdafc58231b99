use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Value, json};

use super::REGISTRY;
use crate::engine::{Arity, EXECUTION_ONLY, KeyInputs, OperatorDefinition, Workflow};
use crate::pipeline::layers::{Layers, read_text};
use crate::pipeline::schema;
use crate::store::Hash;

/// `None` if the parameters are refused.
fn key(definition: &OperatorDefinition, with: &Value) -> Option<Hash> {
    let optional = ["fallback", "index", "evaluator"];
    let inputs = definition.spec.inputs.iter();
    let wanted =
        inputs.filter(|input| input.arity != Arity::Optional || optional.contains(&input.name));
    let inputs = Value::from_iter(wanted.map(|input| (input.name, input.kind.0)));
    let stages = json!({
        "tested": {"op": definition.spec.name, "inputs": inputs, "with": with},
        "table": {"op": "countdown.generate", "matrix": {"x": [1, 2]}, "seed": "${x}"},
        "index": {"op": "search.index", "inputs": {"data": "table"}},
        "model": {"op": "model.load", "with": {"source": "owner/name"}},
    });
    let (layers, _) =
        Layers::read(Path::new("p.yaml"), json!({"stages": stages}).to_string(), &read_text);
    let workflow = Workflow::new(layers.into(), &[], &REGISTRY, &|_, _| false).ok()?;
    Some(KeyInputs::new(&workflow.stages[0], &[], |_| Hash::of_parts(["content"])).key())
}

/// Values of many types, of which every parameter accepts one that is not its default.
fn candidates(property: &Value) -> Vec<Value> {
    let described = schema::describe(property);
    let choices = described.split('`').skip(1).step_by(2).map(Value::from);
    // On the host that `model.remote` is given below: another host would be another key.
    let a_file = "http://localhost:2/rows.csv";
    let others = json!([3, 5, 0.25, true, false, "x", [0.5, 0.6], [3, 4], {"x": 1}, {"x": "y"}, {"use": "rerank"}, {"wrong": 0}, {"rank": 2}, ["x", "y"], {"samples": 2}, "TUNEGRAPH_KEY_X", a_file]);
    choices.chain(others.as_array().unwrap().clone()).collect()
}

/// Each parameter with the values to try for it, and those inside it likewise.
fn trials(schema: &Value, base: &Value) -> Vec<(String, bool, Vec<Value>)> {
    let mut all = vec![];
    for (name, property) in schema["properties"].as_object().unwrap() {
        let with = |value: Value| {
            let mut with = base.clone();
            with[name] = value;
            with
        };
        all.push((
            name.clone(),
            property.get(EXECUTION_ONLY).is_none(),
            candidates(property).into_iter().map(with).collect(),
        ));
        let inner = schema::nested(property)
            .map(|nested| trials(nested, base.get(name).unwrap_or(&json!({}))));
        for (inner, is_keyed, values) in inner.unwrap_or_default() {
            all.push((format!("{name}.{inner}"), is_keyed, values.into_iter().map(with).collect()));
        }
    }
    all
}

#[test]
fn every_parameter_changes_the_key_unless_it_is_execution_only() {
    for definition in REGISTRY.iter() {
        let mut bases = vec![least_parameters(definition)];
        if definition.spec.name == "eval.strategies" {
            bases
                .extend(["tree_search", "revise"].map(|name| json!({"strategies": {"use": name}})));
        }
        // For each parameter: whether it should change the key, and whether each accepted value did.
        let mut found: BTreeMap<String, (bool, Vec<bool>)> = BTreeMap::new();
        for base in bases {
            let usual = key(definition, &base).unwrap();
            for (name, is_keyed, values) in trials(definition.schema(), &base) {
                let keys = values.iter().filter_map(|with| key(definition, with));
                found
                    .entry(name)
                    .or_insert((is_keyed, vec![]))
                    .1
                    .extend(keys.map(|key| key != usual));
            }
        }
        for (name, (is_keyed, changed)) in found {
            let name = format!("{name} of {}", definition.spec.name);
            assert!(!changed.is_empty(), "nothing was accepted for {name}");
            assert_eq!(changed.contains(&true), is_keyed, "{name}");
        }
    }
}

fn least_parameters(definition: &OperatorDefinition) -> Value {
    match definition.spec.name {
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

/// A key that moves makes every stored result of its operator stale, so it may move only with `Spec::version`.
#[test]
fn each_operators_key_is_what_it_was_when_released() {
    let pinned =
        std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/keys.json")).unwrap();
    let keys = Value::from_iter(REGISTRY.iter().map(|definition| {
        let (spec, key) =
            (&definition.spec, key(definition, &least_parameters(definition)).unwrap());
        (format!("{} version {}", spec.name, spec.version), key.to_string())
    }));
    let pinned: Value = serde_json::from_slice(&pinned).unwrap();
    let new = keys.as_object().unwrap().iter().filter(|(name, key)| pinned[name] != **key);
    let new = String::from_iter(new.map(|(name, key)| format!("  \"{name}\": {key},\n")));
    assert!(keys == pinned, "tests/fixtures/keys.json lacks:\n{new}");
}
