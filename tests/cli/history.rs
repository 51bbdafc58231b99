//! Run records, `runs` and `diff`.

use std::process::Command;

use serde_json::{Value, json};

use crate::common::*;

fn project() -> Project {
    let project = Project::new(
        "rows: {op: data.load, with: {source: r.jsonl}}
        some: {op: data.sample, inputs: {data: rows}, with: {count: 2}}",
    );
    project.write_rows("r.jsonl", (0..5).map(|n| json!({"n": n})));
    project
}

fn parsed(project: &Project, arguments: &str) -> Value {
    serde_json::from_str(&project.succeed(&format!("{arguments} --json"))).unwrap()
}

#[test]
fn a_run_leaves_its_resolved_stages_metrics_versions_and_commit() {
    let project = project();
    assert_says(&project.fail("runs", 2), &["run a pipeline first"]);
    let git = |arguments: &str| {
        finish(Command::new("git").args(arguments.split(' ')).current_dir(project.path("")), 0).0
    };
    git("init --quiet");
    git(
        "-c user.name=a -c user.email=a@example.org -c commit.gpgsign=false commit --allow-empty -m first",
    );
    let report = project.run("--set some.count=3");
    let run = parsed(&project, "runs 1");
    assert_eq!(run["commit"], git("rev-parse HEAD").trim());
    assert_eq!([&run["version"], &run["set"][0]], [env!("CARGO_PKG_VERSION"), "some.count=3"]);
    let stage = &run["stages"][1];
    assert_eq!(
        [&stage["with"], &stage["metrics"]],
        [&json!({"count": 3, "shuffle": true}), &json!({"rows": 3.0})]
    );
    assert_eq!(stage["key"], report.0["some"]["key"]);

    project.write("r.jsonl", "{");
    project.fail("run p.yaml", 1);
    assert_says(
        &project.succeed("runs p.yaml"),
        &["p.yaml --set some.count=3", "2 ran", "1 failed, 1 skipped"],
    );
    assert_says(&project.succeed("runs 2"), &["r.jsonl"]);
    assert_says(&project.fail("runs 3", 2), &["no run 3"]);
}

#[test]
fn a_diff_names_the_parameters_sources_and_metrics_that_changed() {
    let project = project();
    project.run("");
    project.run("--set some.count=4");
    let diff = parsed(&project, "diff");
    assert_eq!(diff["parameters"], json!([{"stage": "some", "name": "count", "a": 2, "b": 4}]));
    assert_eq!(diff["metrics"], json!([{"stage": "some", "name": "rows", "a": 2.0, "b": 4.0}]));
    project.write_rows("r.jsonl", [json!({"n": 1})]);
    project.run("rows");
    assert_says(
        &project.succeed("diff 1 3"),
        &["content of source", "-4", "1 stage only in run 1: some"],
    );
}

#[test]
fn a_stage_that_became_a_matrix_is_set_beside_its_arms() {
    let project = project();
    project.run("");
    project.pipeline(
        "rows: {op: data.load, with: {source: r.jsonl}}
        some: {op: data.sample, matrix: {n: [2, 3]}, inputs: {data: rows}, with: {count: '${n}'}}",
    );
    project.run("");
    assert_eq!(
        parsed(&project, "diff")["metrics"],
        json!([{"stage": "some@n=3", "name": "rows", "a": 2.0, "b": 3.0}])
    );
    assert_eq!(
        parsed(&project, "diff 2 1")["parameters"],
        json!([{"stage": "some@n=3", "name": "count", "a": 3, "b": 2}])
    );
}

#[test]
fn a_locked_run_is_listed_as_one_and_an_empty_cache_does_not_erase_the_lock() {
    let project = project();
    project.run("");
    project.succeed("lock p.yaml");
    project.run("--locked");
    assert_eq!(project.succeed("runs").matches("p.yaml --locked").count(), 1);

    let clone = project.share(&["p.yaml", "p.lock", "r.jsonl"]);
    assert_says(&clone.fail("lock p.yaml", 2), &["holds results that this cache lacks"]);
    assert_eq!(clone.read("p.lock"), project.read("p.lock"));
}

#[test]
fn a_record_that_was_cut_short_is_an_unfinished_run() {
    let project = project();
    project.run("");
    let whole = project.read("cache/v1/runs/1.jsonl");
    project.write("cache/v1/runs/1.jsonl", &whole[..whole.len() - 60]);
    assert_says(&project.succeed("runs"), &["1 ran, unfinished"]);
    assert_eq!(parsed(&project, "run p.yaml")["run"], 2);
}

#[test]
fn no_password_or_token_in_a_url_reaches_a_record_or_a_report() {
    let project = project();
    let set = "--set rows.source=http://me:hunter2@127.0.0.1/r.jsonl?token=hunter2";
    project.fail(&format!("run p.yaml --offline {set}"), 1);
    project.succeed(&format!("report p.yaml {set}"));
    for file in ["cache/v1/runs/1.jsonl", "p.html"] {
        let text = String::from_utf8(project.read(file)).unwrap();
        assert!(text.contains("r.jsonl") && !text.contains("hunter2"), "{file}");
    }
}

#[test]
fn a_plan_says_how_long_a_stale_stage_took() {
    let project = project();
    assert!(project.plan("").0["rows"].get("last_seconds").is_none());
    let first = project.run("");
    assert_eq!(
        project.plan("--set some.count=1").0["some"]["last_seconds"],
        first.0["some"]["seconds"]
    );
    assert_says(
        &project.succeed("plan p.yaml --set some.count=1"),
        &["count: 2 → 1 (", "s last time)"],
    );
}
