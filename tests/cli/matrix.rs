//! Arms: how they are named, what they share, and what gathers them.

use serde_json::json;

use crate::common::*;

/// Each arm of `fit` gives every row the score `a` + `b` / 10, and the first row 1 more.
const SWEEP: &str = "rows: {op: data.load, with: {source: r.jsonl}}
    fit: {op: data.map, matrix: {a: [1, 3, 2], b: [0, 1]}, inputs: {data: rows}, with: {columns: {score: '{{ ${a} + ${b} / 10 + bonus }}'}}}
    kept: {op: data.filter, inputs: {data: fit}, with: {where: 'score > 2.05'}}";

fn sweep(more: &str) -> Project {
    let project = Project::new(&format!("{SWEEP}\n{more}"));
    project
        .write_rows("r.jsonl", (0..4).map(|n| json!({"question": n, "bonus": u8::from(n == 0)})));
    project
}

#[test]
fn readers_fan_out_and_a_new_value_runs_only_its_arms() {
    let project = sweep("all: {op: eval.compare, inputs: {results: fit}}");
    let first = project.run("");
    assert_eq!(first.0.len(), 1 + 6 + 6 + 1);
    assert_eq!(first.metric("kept@a=2@b=1", "rows"), 4.0);
    assert_eq!(first.metric("kept@a=2@b=0", "rows"), 1.0);
    let second = project.run("--set a=[1,5,3,2]");
    assert_eq!(second.ran(), "all fit@a=5@b=0 fit@a=5@b=1 kept@a=5@b=0 kept@a=5@b=1");
    assert_eq!(second.reason("all"), "`fit@a=5@b=0` was added, `fit@a=5@b=1` was added");
    let reordered = project.run("--set a=[1,2,3,5]");
    assert_eq!(reordered.ran(), "all");
    assert_eq!(project.column("all --set a=[1,2,3,5]", "a"), json!([1, 1, 2, 2, 3, 3, 5, 5]));
}

#[test]
fn stages_are_chosen_by_name_glob_or_arm() {
    let project = sweep("");
    assert_eq!(project.run("kept@b=1@a=3e0").ran(), "fit@a=3@b=1 kept@a=3@b=1 rows");
    assert_eq!(project.run("f*@a=3").ran(), "fit@a=3@b=0");
    assert_eq!(project.run("@a=1 --force fit@a=3@b=0").0.len(), 6);
    assert_says(&project.fail("run p.yaml fit@a=7", 2), &["no arm with `a=7`", "`1`, `3`, `2`"]);
    assert_says(&project.fail("show p.yaml fit@a=3.data", 2), &["`fit.data@a=3`"]);
    assert_says(&project.fail("export p.yaml fit --to x", 2), &["6 results", "`fit@a=1@b=0`"]);
    assert_eq!(project.column("fit@a=1", "b"), json!([0, 0, 0, 0, 1, 1, 1, 1]));
    assert_says(&project.succeed("show p.yaml fit@a=1"), &["a  b  rows", "2 results"]);
    assert!(project.path("cache/latest/p/fit@a=1@b=0/data.jsonl").is_file());
}

#[test]
fn axes_match_by_name_and_an_input_that_lacks_one_is_shared() {
    let project = sweep(
        "parts: {op: data.split, matrix: {seed: [0, 1]}, seed: '${seed}', inputs: {data: fit@a=1}, with: {parts: {x: 0.5, y: 0.5}}}
        both: {op: data.mix, inputs: {data: [parts.x@seed=1, kept, rows]}}
        few: {op: data.map, matrix: {a: [3]}, inputs: {data: fit@b=0}, with: {columns: {own: '${a}'}}}
        either: {op: data.sample, matrix: {from: {raw: rows, best: fit@a=3@b=1}}, inputs: {data: '${from}'}}",
    );
    let report = project.run("");
    let named = |stage: &str| {
        Vec::from_iter(report.0.keys().filter(|name| name.starts_with(stage)).cloned())
    };
    assert_eq!(named("both").len(), 6);
    assert_eq!(report.metric("both@b=1@a=2", "rows"), 2.0 + 4.0 + 4.0);
    assert_eq!(named("few"), ["few@a=3"]);
    assert_eq!(named("either"), ["either@from=best", "either@from=raw"]);
    assert_eq!(project.rows("parts.y@b=0@seed=0").len(), 2);
}

#[test]
fn any_value_gives_a_name_that_is_safe_and_holds_no_secret() {
    let project = sweep(
        "m: {op: data.map, inputs: {data: rows}, with: {columns: {v: '${v}'}}, matrix: {v: [1e-3, ../a b, [q, v], {r: 8}, null, 'https://me:hunter2@h/x']}}",
    );
    let names = project.plan("m").with("waiting");
    assert_says(&names, &["m@v=0.001", "m@v=.._a_b", "m@v=q_v", "m@v=r_8", "m@v=null", "m@v=url_"]);
    assert!(!names.contains("hunter2"));
}

#[test]
fn a_comparison_averages_an_axis_and_gives_its_spread() {
    let project = sweep(
        "all: {op: eval.compare, inputs: {results: fit}, with: {over: b, baseline: best}}
        each: {op: eval.compare, gather: [a], inputs: {results: fit}, with: {baseline: a=2}}",
    );
    let report = project.run("");
    let near = |stage, metric, wanted: f64| {
        assert!((report.metric(stage, metric) - wanted).abs() < 1e-4, "{metric} of {stage}")
    };
    near("all", "a=1/mean", 1.3);
    near("all", "a=1/spread", 0.0707);
    near("all", "a=1/difference", -2.0);
    near("each@b=1", "a=3/difference", 1.0);
    // The luck of `b` is part of the interval of a mean, and cancels in a paired difference.
    let width =
        |stage, name| report.metric(stage, &format!("{name}_high")) - report.metric(stage, name);
    assert!(width("all", "a=1/mean") > width("each@b=0", "a=1/mean"));
    assert!(width("all", "a=1/difference") < 1e-9);
    assert_eq!(project.column("all", "runs"), json!([2, 2, 2]));
}

#[test]
fn the_lowest_perplexity_is_best_by_default() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
         text: {op: data.map, matrix: {t: [aaaa, xyzw]}, inputs: {data: rows}, with: {columns: {text: '${t}'}}}
         scored: {op: model.score, inputs: {model: base, data: text}}
         best: {op: select.best, inputs: {candidates: text, results: scored}, with: {metric: perplexity}}",
    );
    project.write_rows("r.jsonl", [json!({"n": 1})]);
    project.run("");
    let means = project.column("best.ranking", "mean");
    assert!(means[0].as_f64().unwrap() < means[1].as_f64().unwrap());
}

#[test]
fn the_best_group_is_handed_on_by_its_first_arm() {
    let project = sweep(
        "best: {op: select.best, inputs: {candidates: fit, results: kept}, with: {metric: rows, over: b}}
        worst: {op: select.best, inputs: {candidates: [fit@a=3, rows], results: [kept@a=3, kept@a=1@b=0]}, with: {metric: rows, goal: min}}
        after: {op: data.sample, inputs: {data: best}}",
    );
    project.run("");
    assert_eq!(project.rows("best"), project.rows("fit@a=3@b=0"));
    assert_eq!(project.column("best.ranking", "a"), json!([3, 2, 1]));
    assert_eq!(project.column("best.ranking", "mean"), json!([4.0, 2.5, 0.5]));
    assert_eq!(project.rows("worst"), project.rows("rows"));
    // A new arm that loses leaves the winner's readers alone.
    assert_eq!(project.run("after --set a=[1,3,2,0]").0["after"]["status"], "cached");
    assert_says(
        &project.fail("run p.yaml --set best.metric=row", 1),
        &["no metric `row`", "`rows`"],
    );
}

#[test]
fn the_best_model_trains_further() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        sft: {op: train.sft, matrix: {lr: [0, 1e-2]}, inputs: {model: base, data: rows, validation: rows}, with: {lr: '${lr}', epochs: 4}}
        best: {op: select.best, inputs: {candidates: sft, results: sft}, with: {metric: validation_loss}}
        further: {op: train.sft, inputs: {model: best, data: rows}}
        direct: {op: train.sft, inputs: {model: sft@lr=0.01, data: rows}}",
    );
    project.write_rows("r.jsonl", [json!({"prompt": "a", "completion": "b"})]);
    let report = project.run("");
    assert_eq!(report.0["further"]["key"], report.0["direct"]["key"]);
}

#[test]
fn mistakes_in_a_matrix_are_reported_once_with_a_fix() {
    let cases = [
        (
            "m: {op: data.sample, matrix: {seed: [1, 2]}, inputs: {data: rows}}",
            "nothing reads the axis `seed`",
        ),
        (
            "m: {op: data.sample, matrix: {n: [1, 1.0, 1]}, inputs: {data: rows}}",
            "two arms would be called `n=1`",
        ),
        ("m: {op: data.sample, matrix: {n: []}, inputs: {data: rows}}", "has no values"),
        ("m: {op: data.sample, matrix: [1], inputs: {data: rows}}", "must be a map"),
        (
            "m: {op: data.sample, matrix: {a: [9]}, inputs: {data: fit}}",
            "no arm for some of these values",
        ),
        ("m: {op: data.sample, inputs: {data: fit@c=1}}", "`fit` has no axis `c`"),
        ("m: {op: data.sample, inputs: {data: fit}, with: {cuont: 1}}", "did you mean `count`"),
        ("m: {op: data.sample, gather: [a], inputs: {data: fit}}", "cannot gather"),
        ("m: {op: data.sample, pin: abcdef12, inputs: {data: fit}}", "cannot be pinned"),
        ("m: {op: eval.compare, gather: [c], inputs: {results: fit}}", "no input has the axis `c`"),
        (
            "m: {op: eval.compare, inputs: {results: fit}, with: {over: [seed]}}",
            "has no axis `seed`",
        ),
        (
            "m: {op: select.best, inputs: {candidates: fit, results: rows}, with: {metric: x}}",
            "differ in `a`",
        ),
        (
            "o: {op: data.sample, matrix: {a: [1]}, inputs: {data: rows}, with: {count: '${a}'}}
            m: {op: data.mix, inputs: {data: [fit, o]}}",
            "different values for `a`",
        ),
    ];
    for (stage, message) in cases {
        let printed = sweep(stage).fail("check p.yaml", 2);
        assert_says(&printed, &[message, "p.yaml:", "help"]);
        assert_eq!(printed.matches("error").count(), 1, "{printed}");
    }
    let many = Vec::from_iter(
        "cdefghijklmnopqrstuvwxyz".chars().map(|axis| format!("{axis}: [0, 1, 2, 3, 4, 5, 6]")),
    );
    let huge = sweep(&format!(
        "m: {{op: data.sample, inputs: {{data: fit}}, matrix: {{{}}}}}",
        many.join(", ")
    ));
    assert_says(&huge.fail("check p.yaml", 2), &["more than 100000 stages"]);
    assert_says(&sweep("").fail("check p.yaml --set fit.columns.score=1", 2), &["--set a="]);
}
