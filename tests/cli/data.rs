use serde_json::{Value, json};

use crate::common::*;

fn run_on(rows: impl IntoIterator<Item = Value>, stages: &str) -> Project {
    let project =
        Project::new(&format!("rows: {{op: data.load, with: {{source: rows.jsonl}}}}\n{stages}"));
    project.write_rows("rows.jsonl", rows);
    project.run("");
    project
}

/// 120 rows, in groups of three; a quarter are of type `b`.
fn numbered() -> impl Iterator<Item = Value> {
    (0..120).map(|n| json!({"n": n, "group": n / 3, "type": if n < 30 { "b" } else { "a" }}))
}

fn count(rows: &[Value], kind: &str) -> usize {
    rows.iter().filter(|row| row["type"] == kind).count()
}

#[test]
fn templates_read_the_input_row_and_never_run_its_text() {
    let project = run_on(
        [json!({"n": 2, "text": "{{ 1 + 1 }} <b>", "old": 0}), json!({"n": 0, "text": "", "old": 0})],
        "mapped: {op: data.map, inputs: {data: rows}, with: {keep: [text], columns: {n: '{{ n + 1 }}', said: \"{{ n }}: {{ text }}\\n\"}}}
         kept: {op: data.filter, inputs: {data: mapped}, with: {where: n >= 2}}",
    );
    assert_eq!(
        project.rows("kept"),
        [json!({"n": 3, "text": "{{ 1 + 1 }} <b>", "said": "2: {{ 1 + 1 }} <b>\n"})]
    );
}

#[test]
fn a_split_keeps_groups_whole_and_strata_in_proportion() {
    let project = run_on(
        numbered(),
        "split: {op: data.split, inputs: {data: rows}, with: {parts: {train: 0.8, test: 0.2}, group_by: group, stratify: type}}",
    );
    let [train, test] = ["split.train", "split.test"].map(|part| project.rows(part));
    assert_eq!(
        [count(&train, "a"), count(&train, "b"), count(&test, "a"), count(&test, "b")],
        [72, 24, 18, 6]
    );
    assert!(test.iter().all(|row| train.iter().all(|other| other["group"] != row["group"])));
}

#[test]
fn a_larger_sample_keeps_a_smaller_one() {
    let project = run_on(
        numbered(),
        "few: {op: data.sample, inputs: {data: rows}, with: {count: 5}}
         more: {op: data.sample, inputs: {data: rows}, with: {count: 9}}
         first: {op: data.sample, inputs: {data: rows}, with: {count: 5, shuffle: false}}",
    );
    assert_eq!(project.rows("few"), project.rows("more")[..5]);
    assert_ne!(project.rows("few"), project.rows("first"));
    assert_eq!(project.column("first", "n"), json!([0, 1, 2, 3, 4]));
}

#[test]
fn a_mix_joins_or_meets_its_ratio_or_says_which_class_is_short() {
    let project = run_on(
        numbered(),
        "one: {op: countdown.generate, with: {count: 1}}
         joined: {op: data.mix, inputs: {data: [rows, one]}}
         mixed: {op: data.mix, inputs: {data: rows}, with: {by: type, weights: {a: 2, b: 1}, count: 30}}",
    );
    let (joined, mixed) = (project.rows("joined"), project.rows("mixed"));
    assert_eq!(
        (joined.len(), joined[0].get("target"), joined[120].get("n")),
        (121, Some(&Value::Null), Some(&Value::Null))
    );
    assert_eq!([count(&mixed, "a"), count(&mixed, "b")], [20, 10]);
    assert_says(
        &project.fail("run p.yaml --set mixed.count=120", 1),
        &["`b` has 30 rows, and the mix needs 40"],
    );
}

#[test]
fn countdown_problems_are_the_same_in_any_order_of_their_numbers() {
    let project = run_on(
        [([1, 2, 3], 6), ([3, 1, 2], 6), ([1, 2, 3], 5)]
            .map(|(nums, target)| json!({"nums": nums, "target": target})),
        "first: {op: data.sample, inputs: {data: rows}, with: {count: 1, shuffle: false}}
         rest: {op: data.exclude, inputs: {data: rows, other: first}}",
    );
    assert_eq!(project.column("rest", "target"), json!([5]));
}

#[test]
fn well_known_shapes_become_tunegraphs_columns() {
    let turns = [("human", "a"), ("human", "b"), ("gpt", "c")]
        .map(|(from, value)| json!({"from": from, "value": value}));
    let project = run_on(
        [json!({"conversations": turns, "instruction": "Add.", "input": "1, 2", "output": 3})],
        "chat: {op: data.format, inputs: {data: rows}, with: {from: sharegpt}}
         plain: {op: data.format, inputs: {data: chat}, with: {from: alpaca}}",
    );
    let row = project.rows("plain").remove(0);
    let messages = [("user", "a"), ("user", "b"), ("assistant", "c")]
        .map(|(role, content)| json!({"role": role, "content": content}));
    assert_eq!(
        json!([row["messages"], row["prompt"], row["completion"]]),
        json!([messages, "Add.\n\n1, 2\n\n", "3"])
    );
}

#[test]
fn nested_columns_survive_export_and_load_in_every_format() {
    let rows = [(1, "a, \"b\"\né"), (2, "c")].map(|(n, text)| json!({"text": text, "nums": [n, 2], "more": {"x": 0.5, "list": [{"y": true}]}}));
    let project = run_on(rows.clone(), "");
    for format in ["jsonl", "csv", "parquet"] {
        project.succeed(&format!("export p.yaml rows --to out/rows.{format}"));
        let set = format!("rows --set rows.source=out/*.{format}");
        project.run(&set);
        assert_eq!(project.rows(&set), rows, "{format}");
    }
    assert_says(&project.fail("export p.yaml rows --to out/rows.csv", 2), &["--overwrite"]);
}

#[test]
fn text_in_a_csv_export_is_not_a_formula() {
    let project = run_on([json!({"text": "=1+1", "n": -3})], "");
    assert_eq!(project.succeed("show p.yaml rows --format csv").lines().nth(1), Some("'=1+1,-3"));
}

#[test]
fn templates_may_be_nested_and_refuse_what_would_silently_be_wrong() {
    let project = run_on(
        [json!({"q": "a < 1", "s": "0.1", "gap": null}), json!({"q": "b", "s": "0.9", "gap": null})],
        "kept: {op: data.filter, inputs: {data: rows}, with: {where: \"s >= 0.7 or q == 'b < 1'\"}}
         chat: {op: data.map, inputs: {data: kept}, with: {columns: {messages: [{role: user, content: '{{ q }}'}]}}}",
    );
    assert_eq!(project.column("chat", "messages"), json!([[{"role": "user", "content": "b"}]]));
    for (setting, words) in [
        ("kept.where=q>1", "compared with a number"),
        ("kept.where=gap<1", "compared with a number"),
        ("chat.columns.x='{{[{1:missing}]}}'", "no column `missing`"),
        ("chat.columns.x='id{{gap}}'", "null"),
    ] {
        assert_says(&project.fail(&format!("run p.yaml --set {setting}"), 1), &[words]);
    }
}

#[test]
fn rows_match_by_their_question_however_it_is_spelt() {
    let chat =
        |reply| json!([{"role": "user", "content": "q"}, {"role": "assistant", "content": reply}]);
    let project = run_on(
        [json!({"nums": [3, 1, 2], "target": 6, "messages": chat("a"), "empty": null})],
        &format!(
            "other: {{op: data.map, inputs: {{data: rows}}, with: {{columns: {{nums: '[1 2 3]', messages: {}}}}}}}
             left: {{op: data.exclude, inputs: {{data: rows, other: other}}}}",
            chat("b")
        ),
    );
    assert_eq!(project.run("").metric("left", "rows"), 0.0);
    assert_eq!(project.run("--set left.on=messages").metric("left", "rows"), 0.0);
    assert_says(&project.fail("run p.yaml --set left.on=empty", 1), &["no value for `empty`"]);
}
