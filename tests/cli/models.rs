use std::collections::HashMap;

use serde_json::{Value, json};

use crate::common::*;

fn trained() -> Project {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 0.01, epochs: 3}}
         other: {op: model.load, with: {source: ./model, precision: f32}}
         by_sft: {op: model.generate, inputs: {model: sft, data: rows}, with: &greedy {temperature: 0, max_new_tokens: 12}}
         by_other: {op: model.generate, inputs: {model: other, data: rows}, with: *greedy}",
    );
    project.write_rows("rows.jsonl", [json!({"prompt": "Say: ", "completion": "hello"})]);
    project
}

fn log_prob(project: &Project, arguments: &str) -> f64 {
    project.run(arguments);
    project.rows(arguments)[0]["logprob"].as_f64().unwrap()
}

#[test]
fn an_exported_adapter_or_merged_model_loads_and_says_the_same() {
    let (project, exact) = (trained(), "--set base.precision=f32");
    let expected = log_prob(&project, &format!("by_sft {exact}"));
    assert!((log_prob(&project, "by_other") - expected).abs() > 0.1);
    for (folder, flag) in [("adapter", ""), ("merged", "--merge")] {
        project.succeed(&format!("export p.yaml sft --to {folder} {flag} {exact}"));
        assert!(
            (log_prob(&project, &format!("by_other --set other.source={folder}")) - expected).abs()
                < 1e-3
        );
    }
    let mut config: Value =
        serde_json::from_slice(&project.read("adapter/adapter_config.json")).unwrap();
    config["use_dora"] = true.into();
    project.write("adapter/adapter_config.json", config.to_string());
    assert_says(
        &project.fail("run p.yaml other --set other.source=adapter", 1),
        &["`use_dora` is not supported"],
    );
}

#[test]
fn sharded_weights_load_and_a_cut_shard_is_named() {
    let project = trained();
    let expected = log_prob(&project, "by_other");
    let shard_of = |name: &str| format!("model-{}.safetensors", 1 + name.len() % 2);
    let (first, second): (HashMap<_, _>, HashMap<_, _>) = tiny::weights(&tiny::config("qwen2"))
        .into_iter()
        .partition(|(name, _)| name.len() % 2 == 0);
    let map: serde_json::Map<_, _> = first
        .keys()
        .chain(second.keys())
        .map(|name| (name.clone(), shard_of(name).into()))
        .collect();
    project.write("model/model.safetensors.index.json", json!({"weight_map": map}).to_string());
    candle_core::safetensors::save(&first, project.path("model/model-1.safetensors")).unwrap();
    candle_core::safetensors::save(&second, project.path("model/model-2.safetensors")).unwrap();
    std::fs::remove_file(project.path("model/model.safetensors")).unwrap();
    assert_eq!(log_prob(&project, "by_other"), expected);

    project.write("model/model-2.safetensors", &project.read("model/model-2.safetensors")[..5000]);
    assert_says(
        &project.fail("run p.yaml other", 1),
        &["model-2.safetensors is not a whole safetensors file"],
    );
}

#[test]
fn another_architecture_is_refused_by_name() {
    let project = trained();
    project.write("model/config.json", tiny::config("gpt2").to_string());
    assert_says(&project.fail("run p.yaml base", 1), &["`gpt2` is not supported"]);
}
