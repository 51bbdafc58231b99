use serde_json::json;

use crate::common::*;

const FIRST: &str = "a: {op: countdown.generate}\n";

#[test]
fn a_mistake_is_shown_with_its_place_and_a_fix_before_anything_runs() {
    for (stage, place, words) in [
        ("a: {op: countdown.generate}", "3:3", "remove one, or rename it"),
        ("b: {op: countdown.generate, with: {count: 1, count: 2}}", "3:48", "`count`"),
        ("b: {op: countdown.generate, with: {cont: 1}}", "3:38", "did you mean `count`?"),
        ("b: {op: countdown.generate, with: {count: many}}", "3:45", "whole number"),
        ("b: {op: countdown.generate, with: {count: '${size}'}}", "3:45", "`size`"),
        ("b: {op: countdown.genrate}", "3:11", "did you mean `countdown.generate`?"),
        ("b: {op: data.sample, input: {data: a}}", "3:24", "did you mean `inputs`?"),
        ("b: {op: data.sample, inputs: {data: aa}}", "3:39", "did you mean `a`?"),
        ("b: {op: data.sample, inputs: {data: b}}", "3:39", "cycle"),
        (
            "b: {op: train.sft, inputs: {model: a, data: a}}",
            "3:38",
            "`model` takes a model, but `a` is a table",
        ),
        ("b: {op: data.load, with: {source: gone.csv}}", "3:37", "there is no file gone.csv"),
    ] {
        let project = Project::new(&format!("{FIRST}{stage}"));
        assert_says(
            &project.fail("run p.yaml", 2),
            &[&format!("p.yaml:{place}"), stage, words, "help:"],
        );
        assert!(!project.path("cache").exists());
    }
}

#[test]
fn check_reports_every_mistake() {
    let project =
        Project::new("a: {op: countdown.generate, with: {cont: 1, numbers: 9}}\nb: {op: nothing}");
    assert_eq!(project.fail("check p.yaml", 2).matches("error:").count(), 3);
}

#[test]
fn an_unknown_name_on_the_command_line_is_refused() {
    let project = Project::new(FIRST);
    assert_says(
        &project.fail("run p.yaml --set a.cont=1", 2),
        &["--set a.cont=1", "did you mean `count`?"],
    );
    assert_says(&project.fail("run p.yaml --set count=1", 2), &["declares no `count`"]);
    assert_says(&project.fail("run p.yaml b", 2), &["no stage `b`"]);
    assert_says(&project.fail("show p.yaml a", 1), &["run `tunegraph run p.yaml a` first"]);
}

#[test]
fn chained_and_much_used_merges_give_the_keys_of_what_is_written_out() {
    let stages = |with: &dyn Fn(usize) -> String| -> String {
        (0..200)
            .map(|n| format!("  s{n}: {{op: countdown.generate, with: {{{}}}}}\n", with(n + 1)))
            .collect()
    };
    let project =
        Project::new(&stages(&|n| format!("count: {n}, numbers: 4, target_range: [5, 50]")));
    let keys = project.plan("").keys();
    let anchors = "x-a: &a {numbers: 4, count: 7}\nx-b: &b {<<: *a, target_range: [5, 50]}\n";
    project.write(
        "p.yaml",
        format!("{anchors}stages:\n{}", stages(&|n| format!("<<: *b, count: {n}"))),
    );
    assert_eq!(project.plan("").keys(), keys);
}

#[test]
fn aliases_that_expand_exponentially_are_refused() {
    let project = Project::new("");
    let levels: String =
        (1..40).map(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
    project.write("p.yaml", format!("x-0: &a0 [1]\n{levels}stages:\n  {FIRST}"));
    assert_says(&project.fail("check p.yaml", 2), &["the aliases expand to too much"]);
}

#[test]
fn parameters_keep_their_type_or_are_spliced_in() {
    let project = Project::new("");
    let pipeline = "\u{feff}params: {lr: 1, word: no}\r\nstages:\r\n  a: {op: countdown.generate, with: {count: 1}}\r\n  b:\r\n    op: data.map\r\n    inputs: {data: a}\r\n    \
                    with: {keep: [], columns: {lr: '${lr}', word: '${word}', text: '${word} $${word}'}}\r\n";
    project.write("p.yaml", pipeline);
    project.run("--set lr=1e-5");
    assert_eq!(
        project.rows("b --set lr=0.00001"),
        [json!({"lr": 1e-5, "word": "no", "text": "no ${word}"})]
    );
}

#[test]
fn a_path_is_relative_to_the_file_or_with_set_to_the_working_directory() {
    let project = Project::new("");
    project.write(
        "inner/p.yaml",
        "params: {file: r.jsonl}\nstages: {rows: {op: data.load, with: {source: '${file}'}}}",
    );
    project.write("inner/r.jsonl", "{}");
    project.write("r.jsonl", "{}{}");
    for (set, rows) in [("", 1.0), ("--set file=r.jsonl", 2.0), ("--set rows.source=r.jsonl", 2.0)]
    {
        assert_eq!(
            Report::parse(&project.succeed(&format!("run inner/p.yaml --json {set}")))
                .metric("rows", "rows"),
            rows
        );
    }
}

#[test]
fn input_past_each_limit_is_refused_within_a_gigabyte() {
    for excess in limits::all() {
        assert_says(&excess.refusal(), &[excess.says]);
    }
}
