//! `extends` and `pin`.

use serde_json::json;

use crate::common::*;

fn family() -> Project {
    let project = Project::new("");
    project.write(
        "base/p.yaml",
        "params: {file: r.jsonl, n: 2}
stages:
  rows: {op: data.load, with: {source: '${file}'}}
  own: {op: data.load, with: {source: r.jsonl}}
  tag: {op: data.map, inputs: {data: rows}, with: {columns: {a: '${n}', b: 2}, keep: [x, y]}}
  last: {op: data.sample, inputs: {data: tag}}
",
    );
    project.write_rows("base/r.jsonl", [json!({"x": "base", "y": 1})]);
    project.write_rows("r.jsonl", [json!({"x": "variant", "y": 1})]);
    project
}

#[test]
fn maps_merge_lists_replace_and_null_removes() {
    let project = family();
    project.succeed("run base/p.yaml");
    project.write(
        "p.yaml",
        "extends: base/p.yaml
params: {n: '${m}', m: 5}
stages: {last: null, tag: {with: {columns: {b: null, c: 3}, keep: [x]}}}",
    );
    let report = project.run("");
    assert_eq!([report.ran(), report.with("cached")], ["tag", "own rows"]);
    assert_says(report.reason("tag"), &["columns.a: 2 → 5"]);
    assert_eq!(project.rows("tag"), [json!({"x": "base", "a": 5, "c": 3})]);
}

#[test]
fn a_path_is_relative_to_the_file_that_wrote_it() {
    let project = family();
    project
        .write("deep/er/middle.yaml", "extends: ../../base/p.yaml\nparams: {file: ../../r.jsonl}");
    project.write("p.yaml", "extends: deep/er/middle.yaml\nstages:\n");
    project.run("");
    assert_eq!(
        [project.column("rows", "x"), project.column("own", "x")],
        [json!(["variant"]), json!(["base"])]
    );
    project.write("p.yaml", "extends: base/p.yaml\nstages: {rows: {matrix: {file: [r.jsonl]}}}");
    project.run("");
    assert_eq!(project.column("rows", "x"), json!(["variant"]));
}

#[test]
fn a_mistake_is_shown_in_the_file_that_has_it() {
    let project = family();
    let cases = [
        ("extends: base/p.yaml\nstages:\n  tag: {with: {kep: []}}", ["p.yaml:3:", "`keep`"]),
        ("extends: base/p.yaml\nstages: {rows: null}", ["base/p.yaml:5:", "no stage `rows`"]),
        ("extends: base/p.yaml\nstages: {lats: null}", ["to remove", "`last`"]),
        ("extends: base/q.yaml", ["p.yaml:1:", "base/q.yaml"]),
        ("extends: ./p.yaml", ["p.yaml:1:", "cycle"]),
        ("extends: [a, b]", ["p.yaml:1:", "one pipeline file"]),
        ("extends: base/p.yaml\nparams: {n: '${m}', m: '${n}'}", ["p.yaml:2:", "cycle"]),
    ];
    for (text, parts) in cases {
        project.write("p.yaml", text);
        assert_says(&project.fail("check p.yaml", 2), &parts);
    }
}

#[test]
fn a_pinned_result_stays_in_use_loudly_and_without_its_inputs() {
    let stages = |pin: &str| {
        format!(
            "rows: {{op: data.load, with: {{source: r.jsonl}}}}
            sft: {{op: train.sft, inputs: {{model: base, data: rows}}{pin}}}
            said: {{op: model.generate, inputs: {{model: sft, data: asked}}, with: {{max_new_tokens: 2}}}}
            asked: {{op: data.load, with: {{source: q.jsonl}}}}"
        )
    };
    let project = Project::with_model(&stages(""));
    project.write_rows("r.jsonl", [json!({"prompt": "a", "completion": "b"})]);
    project.write_rows("q.jsonl", [json!({"prompt": "a"})]);
    let first = project.run("");
    let pin = |key: &str| {
        let base = "base: {op: model.load, with: {source: ./model}}";
        project.pipeline(&format!("{base}\n{}", stages(&format!(", pin: '{}'", &key[..12]))))
    };
    pin(first.0["sft"]["key"].as_str().unwrap());
    project.write_rows("r.jsonl", [json!({"prompt": "c", "completion": "d"})]);

    let report = project.run("said --set said.max_new_tokens=3");
    assert_eq!([report.ran(), report.with("cached")], ["said", "asked base sft"]);
    assert_eq!(
        [&report.0["sft"]["pinned"], &report.0["sft"]["key"]],
        [&json!(true), &first.0["sft"]["key"]]
    );
    assert_says(
        &finish(&mut project.command("run p.yaml"), 0).1,
        &["pinned  sft", "1 pinned", "ignored"],
    );
    assert_says(&project.succeed("plan p.yaml"), &["pinned  sft"]);
    assert_says(&project.fail("run p.yaml --force sft", 2), &["is pinned"]);

    pin(first.0["rows"]["key"].as_str().unwrap());
    assert_says(&project.fail("run p.yaml", 1), &["does not fit"]);
    pin("0123456789ab");
    assert_says(&project.fail("run p.yaml", 1), &["no whole result"]);
    assert_eq!(project.plan("").with("stale"), "sft");
}
