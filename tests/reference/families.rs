//! Compares a tiny random model of each family with transformers and PEFT, on both back ends.

use std::path::Path;

use serde_json::{Value, json};

use super::models::{PIPELINE, TEXT, logits_on};
use super::{assert_within, python, run_tunegraph};
use crate::model::Device;
use crate::model::adapter::LoraAdapter;
use crate::model::tests::family_configs::family_configs;
use crate::model::tests::{TinyModel, flat_values, open_model};
use crate::random::Seed;

const TOLERANCE: f64 = 1e-4;
const GENERATE: &str = "
  greedy:
    op: model.generate
    inputs: {model: start, data: rows}
    with: {temperature: 0, max_new_tokens: 16}";

fn column(folder: &Path, table: &str, name: &str) -> Vec<f64> {
    let text = std::fs::read_to_string(folder.join("cache/latest/p").join(table)).unwrap();
    text.lines().map(|line| line.parse::<Value>().unwrap()[name].as_f64().unwrap()).collect()
}

fn adapter_values(folders: &[&Path]) -> Vec<f32> {
    open_model(folders).adapter.unwrap().tensors.values().flat_map(flat_values).collect()
}

/// Compares logits, greedy decoding, three training steps and their adapter, which it exports.
fn assert_runs_as_theirs(name: &str, folder: &Path, theirs: &Value) {
    let path = |name: &str| folder.join(name);
    for device in [Device::Cpu, Device::Portable].into_iter().chain(Device::Auto.gpus().pop()) {
        let device_name = &device.to_string();
        let check = |what: &str, ours: Vec<f64>, theirs: &Value| {
            assert_within(&format!("{name} on {device_name}: {what}"), ours, theirs, TOLERANCE);
        };
        let widen = |values: Vec<f32>| values.into_iter().map(f64::from).collect::<Vec<_>>();
        check("logits", widen(logits_on(device, &[&path("base")])), &theirs["base"]);
        let old_layout = logits_on(device, &[&path("base"), &path("given")]);
        check("logits with the older config", widen(old_layout), &theirs["base"]);

        let forced = ["--device", device_name, "--force", "sft", "--force", "greedy"];
        run_tunegraph(folder, "run", &forced);
        check("greedy samples", column(folder, "greedy/data.jsonl", "logprob"), &theirs["greedy"]);
        check("losses", column(folder, "sft/log.jsonl", "loss"), &theirs["losses"]);
        let ours = path("ours");
        run_tunegraph(folder, "export", &["sft", "--overwrite", "--to", ours.to_str().unwrap()]);
        let trained = json!(adapter_values(&[&path("base"), &path("trained")]));
        check("trained adapters", widen(adapter_values(&[&path("base"), &ours])), &trained);
    }
    let config = open_model(&[&path("base")]).config;
    let all_linear = LoraAdapter::new(&config, 1, 1.0, &["all-linear".to_owned()], Seed::new(0));
    let adapted = open_model(&[&path("base"), &path("theirs")]).adapter.unwrap();
    assert!(all_linear.unwrap().tensors.keys().eq(adapted.tensors.keys()), "{name}: all-linear");
    run_tunegraph(folder, "export", &["sft", "--merge", "--to", path("merged").to_str().unwrap()]);
}

#[test]
#[ignore = "needs Python"]
fn every_family_agrees_with_transformers_and_peft() {
    let root = tempfile::tempdir().unwrap();
    let rows: Vec<Value> = (1..=6)
        .map(
            |n| json!({"prompt": format!("Count to {}:\n", n * n), "completion": "1,2,".repeat(n)}),
        )
        .collect();
    let families = family_configs();
    for (name, config) in &families {
        let folder = root.path().join(name);
        std::fs::create_dir_all(folder.join("given")).unwrap();
        std::fs::write(folder.join("given/config.json"), config.to_string()).unwrap();
        std::fs::write(folder.join("rows.json"), json!(rows).to_string()).unwrap();
        std::fs::write(folder.join("p.yaml"), [PIPELINE, GENERATE].concat()).unwrap();
    }
    let tiny = TinyModel::new("llama");
    let run_python = |job: &str| {
        let request = json!({
            "job": job, "root": root.path(), "tokenizer": tiny.folder(), "text": TEXT, "rows": rows,
        });
        python("families.py", &request)
    };

    let theirs = run_python("train");
    for (name, _) in &families {
        assert_runs_as_theirs(name, &root.path().join(name), &theirs[name]);
    }
    let loaded = run_python("load");
    for (name, _) in &families {
        let folder = root.path().join(name);
        let ours = logits_on(Device::Cpu, &[&folder.join("base"), &folder.join("ours")]);
        for export in ["adapter", "merged"] {
            let what = format!("{name}: logits of our {export} export");
            assert_within(&what, ours.clone(), &loaded[name][export], TOLERANCE);
        }
    }
}
