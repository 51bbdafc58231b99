//! The operators that rank, match and combine rows.

use serde_json::{Value, json};

use crate::common::*;

/// Runs the stage `out`, which may read `rows` and `other`.
fn run_on(stage: &str, rows: Value, other: Value) -> (Project, Report) {
    let project = Project::new(&format!(
        "rows: {{op: data.load, with: {{source: rows.json}}}}
         other: {{op: data.load, with: {{source: other.json}}}}
         out: {stage}"
    ));
    project.write("rows.json", rows.to_string());
    project.write("other.json", other.to_string());
    let report = project.run("");
    (project, report)
}

#[test]
fn top_keeps_the_best_of_each_group_and_the_earlier_row_of_a_tie() {
    let rows = json!([
        {"id": 0, "q": "b", "score": 1}, {"id": 1, "q": "a", "score": 5}, {"id": 2, "q": "b", "score": 3},
        {"id": 3, "q": "b", "score": 1}, {"id": 4, "q": "a", "score": null},
    ]);
    let stage = "{op: data.top, inputs: {data: rows}, with: {by: q, count: 2}}";
    let (project, report) = run_on(stage, rows, json!([{}]));
    assert_eq!(project.column("out", "id"), json!([2, 0, 1]));
    assert_eq!(report.metric("out", "dropped"), 1.0);
    project.run("--set out.goal=min");
    assert_eq!(project.column("out --set out.goal=min", "id"), json!([0, 3, 1]));
}

#[test]
fn dedup_keeps_the_first_of_each() {
    let rows = json!([{"id": 0, "text": "a"}, {"id": 1, "text": "b"}, {"id": 2, "text": "a"}]);
    let (project, report) = run_on("{op: data.dedup, inputs: {data: rows}}", rows, json!([{}]));
    assert_eq!(project.column("out", "id"), json!([0, 1]));
    assert_eq!(report.metric("out", "dropped"), 1.0);
}

#[test]
fn join_adds_columns_and_counts_the_rows_that_did_not_match_once() {
    let (project, report) = run_on(
        "{op: data.join, inputs: {data: rows, other: other}, with: {on: id}}",
        json!([{"id": 2, "x": "two"}, {"id": 1, "x": "one"}, {"id": 3, "x": "three"}]),
        json!([{"id": "1", "x": "a"}, {"id": 2, "x": "b"}, {"id": 2, "x": "c"}, {"id": 9, "x": "d"}]),
    );
    assert_eq!(project.column("out", "x"), json!(["two", "two", "one"]));
    assert_eq!(project.column("out", "x_other"), json!(["b", "c", "a"]));
    assert_eq!(
        ["unmatched", "repeated", "unused"].map(|name| report.metric("out", name)),
        [1.0; 3]
    );
    project.run("--set out.how=left");
    assert_eq!(project.column("out --set out.how=left", "x_other"), json!(["b", "c", "a", null]));
}

#[test]
fn few_shot_never_gives_a_row_itself() {
    let rows: Value = (0..6).map(|n| json!({"question": format!("q{n}")})).collect();
    let stage = "{op: data.few_shot, inputs: {data: rows, examples: other}, with: {count: 3}}";
    let (project, _) = run_on(stage, rows.clone(), rows);
    for draw in ["shared", "first", "per_row"] {
        project.run(&format!("--set out.draw={draw}"));
        let rows = project.rows(&format!("out --set out.draw={draw}"));
        for row in &rows {
            let examples = row["examples"].as_array().unwrap();
            assert_eq!(examples.len(), 3);
            assert!(examples.iter().all(|example| example["question"] != row["question"]), "{row}");
        }
        if draw == "first" {
            assert_eq!(
                rows[1]["examples"],
                json!(["q0", "q2", "q3"].map(|q| json!({"question": q})))
            );
        }
    }
    assert_says(&project.fail("run p.yaml --set out.count=6", 1), &["only 5 examples"]);
}

#[test]
fn exclude_drops_rows_that_share_a_run_of_words() {
    let (project, report) = run_on(
        "{op: data.exclude, inputs: {data: rows, other: other}, with: {ngram: 4}}",
        json!([{"text": "So: TOM has three apples!"}, {"text": "Tom has three pears"}, {"text": "hi"}]),
        json!([{"text": "Tom has three apples and eats one."}, {"text": "hi"}]),
    );
    assert_eq!(project.column("out", "text"), json!(["Tom has three pears"]));
    assert_eq!(["excluded", "overlapping"].map(|name| report.metric("out", name)), [2.0, 1.0]);
}

/// Enough rows for many chunks, and for a stage to be given several threads.
const MANY_ROWS: usize = 60_000;

fn project_with_many_rows(last_line: &str) -> Project {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         doubled: {op: data.map, inputs: {data: rows}, with: {columns: {twice: '{{ 2 * n }}'}}}
         kept: {op: data.filter, inputs: {data: doubled}, with: {where: twice % 3 == 0}}",
    );
    let line = |n| format!("{}\r\n", json!({"n": n, "text": "é".repeat(n % 40)}));
    project.write("rows.jsonl", String::from_iter((0..MANY_ROWS).map(line)) + last_line);
    project
}

#[test]
fn a_large_table_keeps_its_order_and_its_bytes_on_any_number_of_threads() {
    let project = project_with_many_rows("");
    project.run("--threads 1");
    let on_one_thread = project.hashes();
    project.run("--threads 4 --force rows --force doubled --force kept");
    assert_eq!(project.hashes(), on_one_thread);
    assert_eq!(project.column("kept", "n"), Value::from_iter((0..MANY_ROWS).step_by(3)));
}

#[test]
fn an_odd_line_at_the_end_of_a_large_table_is_read_or_named_as_in_a_small_one() {
    let project = project_with_many_rows(r#"{"n": 3, "id": 123456789012345678901234}"#);
    let report = project.run("--threads 4");
    assert_eq!(report.metric("rows", "rows"), MANY_ROWS as f64 + 1.0);
    assert_says(&report.notes("rows"), &["beyond 64 bits", "line 60001"]);
    assert_eq!(project.rows("kept").last().unwrap()["id"], "123456789012345678901234");

    let cut_short = project_with_many_rows(r#"{"n": "#).fail("run p.yaml --threads 4", 1);
    assert_says(&cut_short, &["line 60001", "cut short"]);
    let lacks_column = project_with_many_rows(r#"{"m": 1}"#).fail("run p.yaml --threads 4", 1);
    assert_says(&lacks_column, &["row 60001 of `rows`", "no column `n`"]);
}

#[test]
fn rows_that_grow_a_thousandfold_all_come_out_in_order() {
    let rows = Value::from_iter((0..500).map(|n| json!({"n": n})));
    let stage =
        r#"{op: data.map, inputs: {data: rows}, with: {columns: {long: "{{ 'x' * 9000 }}"}}}"#;
    let (project, _) = run_on(stage, rows, json!([{}]));
    assert_eq!(project.column("out", "n"), Value::from_iter(0..500));
}
