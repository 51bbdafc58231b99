//! Each grader, extraction, and weighted sums, through `eval.grade`.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server};
use crate::common::*;

fn grading(grader: &str, rows: impl IntoIterator<Item = Value>) -> Project {
    let project = Project::new(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         graded: {{op: eval.grade, inputs: {{data: rows}}, with: {{grader: {grader}}}}}"
    ));
    project.write_rows("rows.jsonl", rows);
    project
}

/// Each case is a completion, an answer and the score that they must get.
#[track_caller]
fn assert_scores(grader: &str, cases: Value) {
    let cases = cases.as_array().unwrap();
    let rows = cases.iter().map(|case| json!({"completion": case[0], "answer": case[1]}));
    let project = grading(grader, rows);
    project.run("");
    let rows = project.rows("graded");
    assert_eq!(rows.len(), cases.len());
    for (row, case) in rows.iter().zip(cases) {
        assert_eq!(row["score"].as_f64(), case[2].as_f64(), "{grader}: {case}");
    }
}

#[test]
fn exact_and_f1_keep_the_punctuation_that_changes_a_meaning() {
    for grader in ["exact", "f1"] {
        assert_scores(
            grader,
            json!([
                ["-5", "5", 0],
                ["1.5", "15", 0],
                ["3/4", "34", 0],
                ["C++", "C#", 0],
                ["18.00", "18", 1],
                ["The Beatles.", "beatles", 1],
            ]),
        );
    }
    assert_scores("{use: exact, normalize: squad}", json!([["-5", "5", 1], ["18.00", "18", 0]]));
}

#[test]
fn text_graders_compare_with_any_accepted_answer() {
    assert_scores(
        "match",
        json!([
            [" Paris\n", "Paris", 1],
            ["paris", "Paris", 0],
            ["b", ["a", "b"], 1],
            ["4", 4, 1],
            ["a", null, null]
        ]),
    );
    assert_scores("{use: match, ignore_case: true}", json!([["PARIS", "Paris", 1]]));
    assert_scores("contains", json!([["It is Paris.", "Paris", 1], ["It is Rome.", "Paris", 0]]));
    assert_scores(r"{use: regex, pattern: '^\d+$'}", json!([["12", null, 1], ["12a", null, 0]]));
    assert_scores("rouge_l", json!([["a b c d", "a x c y", 0.5], ["", "a", 0]]));
    assert_scores("chrf", json!([["same text", "same text", 1], ["xyz", "abc", 0]]));
}

#[test]
fn number_compares_the_last_numbers_as_exact_fractions() {
    assert_scores(
        "number",
        json!([
            ["3 + 4 gives $1,234.50.", "2 + 2\n#### 1234.5", 1],
            ["-5", "5", 0],
            ["so \\frac{1}{2}", "0.5", 1],
            ["1/3", "0.3333333333333333", 0],
            ["9007199254740993", "9007199254740992", 0],
            ["no idea", 7, 0],
        ]),
    );
    assert_scores("{use: number, tolerance: 0.01}", json!([["2.15", 2.14, 1], ["2.16", 2.14, 0]]));
    let project = grading("number", [json!({"completion": "1", "answer": "one"})]);
    assert_says(&project.fail("run p.yaml", 1), &["row 1", "has no number"]);
}

#[test]
fn json_and_tool_calls_are_compared_by_value() {
    assert_scores(
        "{use: json, schema: {type: object, required: [a]}}",
        json!([
            [r#"{"b": 2.0, "a": 1}"#, {"a": 1, "b": 2}, 1],
            [r#"{"a": 2}"#, r#"{"a": 1}"#, 0],
            [r#"{"a": 2}"#, null, 1],
            [r#"{"b": 2}"#, null, 0],
            [r#"{"a": "#, null, 0],
        ]),
    );
    let call = json!({"name": "add", "arguments": {"x": 1, "y": 2}});
    assert_scores(
        "tool_call",
        json!([
            [r#"<tool_call>{"name": "add", "arguments": {"y": 2, "x": 1}}</tool_call>"#, call, 1],
            [r#"{"name": "add", "parameters": {"x": 1, "y": 2}}"#, [call], 1],
            [r#"{"name": "add", "parameters": {"x": 1}}"#, call, 0],
            ["I need no tool.", [], 1],
        ]),
    );
}

#[test]
fn extraction_picks_what_is_graded_and_counts_what_it_misses() {
    for (extract, completion) in [
        ("last_number", "1 or 42."),
        ("boxed", r"\boxed{1} no, \boxed{42}"),
        ("first_line", "\n42\nbecause"),
        ("last_line", "because\n42\n"),
        ("{after: '####'}", "#### 1\n#### 42\nthanks"),
        ("{tag: answer}", "<answer>1</answer><answer> 42 </answer>"),
        (r"{regex: 'is (\d+)'}", "is 1, is 42"),
        ("{json: /a/0}", "Here:\n```json\n{\"a\": [42]}\n```"),
    ] {
        let rows = [completion, ""].map(|text| json!({"completion": text, "answer": "42"}));
        let project = grading(&format!("{{use: match, extract: {extract}}}"), rows);
        assert_eq!(project.run("").metric("graded", "not_extracted"), 1.0, "{extract}");
        assert_eq!(project.column("graded", "extracted"), json!(["42", null]), "{extract}");
        assert_eq!(project.column("graded", "correct"), json!([true, false]), "{extract}");
    }
}

#[test]
fn a_weighted_sum_has_a_column_and_a_metric_for_each_part_that_applies() {
    let project = grading(
        "[{use: number, name: right, answer_column: gold}, {use: regex, name: format, pattern: '####', weight: 0.5}, \
          {use: expression, name: long, score: '(completion | length > 3) if strict else none', weight: -0.25}]",
        [
            json!({"completion": "#### 4", "gold": 4, "strict": true}),
            json!({"completion": "5", "gold": 4, "strict": false}),
            json!({"completion": "#### 5", "gold": null, "strict": false}),
        ],
    );
    let report = project.run("");
    assert_eq!(project.column("graded", "score"), json!([1.25, 0.0, 0.5]));
    assert_eq!(project.column("graded", "right"), json!([1.0, 0.0, null]));
    assert_eq!(["right", "long"].map(|part| report.metric("graded", part)), [0.5, 1.0]);
}

#[test]
fn a_missing_extraction_counts_as_wrong_if_the_grader_tells_right_from_wrong() {
    let rows = || {
        [json!("1"), json!(r"\boxed{1}"), json!(null), json!("no")]
            .map(|completion| json!({"completion": completion, "answer": "1"}))
    };
    let project =
        grading("{use: expression, score: 'extracted == answer', extract: boxed}", rows());
    assert_eq!(project.run("").metric("graded", "accuracy"), 1.0 / 3.0);
    assert_eq!(project.column("graded", "correct"), json!([false, true, null, false]));

    let project = grading("{use: f1, extract: boxed}", rows());
    assert!(project.run("").0["graded"]["metrics"].get("accuracy").is_none());
    assert!(project.rows("graded").iter().all(|row| row.get("correct").is_none()));
}

#[test]
fn json_compares_an_extracted_field_and_skips_rows_whose_named_answer_is_null() {
    assert_scores(
        "{use: json, extract: {json: /name}, answer_column: answer}",
        json!([
            [r#"{"name": "Ada"}"#, "Ada", 1],
            [r#"{"name": "42"}"#, "42", 1],
            [r#"{"name": "Ada"}"#, "Bob", 0],
            [r#"{"name": "Ada"}"#, null, null],
        ]),
    );
}

#[test]
fn a_score_that_is_not_finite_is_an_error_that_names_the_row() {
    let rows = [1, 0].map(|n| json!({"completion": "", "n": n}));
    let project = grading("{use: expression, score: '1.0 / n'}", rows);
    assert_says(&project.fail("run p.yaml", 1), &["row 2"]);
}

#[test]
fn thinking_is_not_graded() {
    assert_scores(
        "exact",
        json!([["<think>x</think>Paris", "Paris", 1], ["<think>Paris</think>Rome", "Paris", 0]]),
    );
    assert_scores("contains", json!([["<think>Paris, or", "Paris", 0]]));
}

#[test]
fn a_null_completion_gets_a_null_score_and_no_judge_sees_it() {
    let rows = [json!(null), json!("Paris")]
        .map(|completion| json!({"question": "?", "completion": completion, "answer": "Paris"}));
    let project = grading("exact", rows);
    let judge = Server::replying(vec![Reply::saying("1")]);
    let with_judge = format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         judge: {{op: model.remote, with: {{model: m, url: '{}'}}}}
         graded: {{op: eval.grade, inputs: {{data: rows, judge: judge}}}}",
        judge.url
    );
    for pipeline in [None, Some(with_judge)] {
        pipeline.inspect(|stages| project.pipeline(stages));
        let report = project.run("");
        assert_eq!(["unusable", "score"].map(|name| report.metric("graded", name)), [1.0, 1.0]);
        assert_eq!(project.column("graded", "score"), json!([null, 1.0]));
    }
    assert_eq!(judge.heard().len(), 1);
}

#[test]
fn a_local_judge_names_the_row_that_is_too_long_after_rows_that_it_skipped() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         graded: {op: eval.grade, inputs: {data: rows, judge: base}, with: {prompt: '{{ completion }}'}}",
    );
    let completions = [json!(null), json!("short"), json!("long ".repeat(2000))];
    project.write_rows("rows.jsonl", completions.map(|text| json!({"completion": text})));
    assert_says(&project.fail("run p.yaml", 1), &["row 3 of `rows`", "shorten it"]);
}

#[test]
fn check_names_each_mistake_in_a_grader() {
    for (grader, message) in [
        ("numbr", "number"),
        ("regex", "needs `pattern`"),
        ("{use: regex, pattern: '('}", "pattern"),
        ("{use: number, pattern: x}", "has no use for `pattern`"),
        ("[number, number]", "two graders are called `number`"),
        ("{use: number, name: completion}", "would overwrite"),
        ("{use: expression, score: 'completion | no_such_filter'}", "no_such_filter"),
        ("{use: json, schema: {type: thing}}", "JSON Schema"),
        ("{use: match, extract: {json: name}}", "starts with a slash"),
        ("judge", "needs a judge"),
    ] {
        assert_says(&grading(grader, []).fail("check p.yaml", 2), &["p.yaml", message]);
    }
    let unused = grading("exact, scores: {wrong: -1}", []);
    assert_says(
        &finish(&mut unused.command("check p.yaml"), 0).1,
        &["`scores.wrong` has no effect"],
    );
}

#[test]
fn leaving_the_grader_out_on_another_task_lists_the_graders() {
    let project = grading("null", [json!({"completion": "a", "answer": "a"})]);
    assert_says(
        &project.fail("run p.yaml", 1),
        &["`grader` is not set", "match, contains, number"],
    );
}
