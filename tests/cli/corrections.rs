//! A corrected operator gets a new key only for the inputs that it used to misread.

use serde_json::{Value, json};

use crate::common::*;

const STAGES: &str = "rows: {op: data.load, with: {source: rows.jsonl}}
    sft: {op: train.sft, inputs: {model: base, data: rows}}
    samples: {op: model.generate, inputs: {model: base, data: rows}, with: {max_new_tokens: 2}}";

fn chat(reply: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "a"}, reply]})
}

fn plain_row() -> Value {
    chat(json!({"role": "assistant", "content": "b"}))
}

fn unweighted_row() -> Value {
    chat(json!({"role": "assistant", "content": "c", "weight": 0}))
}

/// Runs the pipeline, and returns the versions that the keys of `sft` and `samples` hold.
fn versions(project: &Project) -> [u64; 2] {
    project.run("");
    let runs: Value = project.succeed("runs --json").parse().unwrap();
    let newest = runs["runs"].as_array().unwrap().iter().max_by_key(|run| run["number"].as_u64());
    let stages = newest.unwrap()["stages"].as_array().unwrap();
    ["sft", "samples"].map(|name| {
        stages.iter().find(|stage| stage["name"] == name).unwrap()["version"].as_u64().unwrap()
    })
}

#[test]
fn only_rows_and_models_that_were_misread_raise_the_version() {
    let project = Project::with_model(STAGES);
    project.write_rows("rows.jsonl", [plain_row()]);
    assert_eq!(versions(&project), [1, 2]);

    project.write_rows("rows.jsonl", [plain_row(), unweighted_row()]);
    assert_eq!(project.run("").reason("sft"), "`rows` changed");
    assert_eq!(versions(&project), [2, 3]);

    project.write_rows("rows.jsonl", [plain_row(), json!({"prompt": "a", "completion": ""})]);
    assert_eq!(versions(&project), [2, 2]);

    project.write_rows("rows.jsonl", [plain_row()]);
    project.write(
        "model/chat_template.jinja",
        "{% for m in messages %}{{ pad_token }}{{ m.content }}<end>{% endfor %}",
    );
    assert_eq!(versions(&project), [2, 3]);
}

#[test]
fn a_result_on_a_remote_is_found_without_fetching_the_rows_to_check() {
    for rows in [vec![plain_row()], vec![plain_row(), unweighted_row()]] {
        let project = Project::with_model(STAGES);
        project.write_rows("rows.jsonl", rows);
        let first = project.run("");
        project.succeed("cache push p.yaml --remote remote");
        let table = project.read(first.output("rows", "data"));
        std::fs::remove_dir_all(project.path("cache")).unwrap();

        assert_eq!(project.plan("--remote remote").keys(), first.keys());
        assert!(!project.path("cache").join(blob_place(&table)).exists());
    }
}
