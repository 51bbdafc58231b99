//! The page that `report` writes.

use std::process::Command;

use serde_json::{Value, json};

use crate::common::*;

const HOSTILE: &str = "</pre><script>document.title='run'</script><img src=missing.png>{{ 6 * 7 }}";

/// With one result of each kind, under names that say nothing of it.
fn project() -> Project {
    let project = Project::with_model(
        "a: {op: countdown.generate, with: {count: 6, numbers: 3}}
        b: {op: data.map, inputs: {data: a}, with: {columns: {prompt: '{{ target }}', completion: x}}}
        c: {op: train.sft, matrix: {lr: [1e-4, 1e-3, 1e-2]}, inputs: {model: base, data: b, validation: b}, with: {lr: '${lr}', batch_size: 2}}
        d: {op: train.rloo, inputs: {model: base, data: b}, with: {steps: 2, batch_size: 2, max_new_tokens: 4}}
        e: {op: eval.strategies, inputs: {model: c, data: b}, with: {strategies: [single, rerank], max_new_tokens: 4, pass_at: [2]}}
        f: {op: eval.compare, inputs: {results: e}}
        g: {op: data.load, with: {source: r.jsonl}}
        h: {op: eval.grade, inputs: {data: g}, with: {grader: f1, by: type}}
        i: {op: eval.threshold_sweep, inputs: {direct: h, searched: h}}
        j: {op: eval.compare, inputs: {results: h}, with: {by: type}}
        k: {op: select.best, inputs: {candidates: c, results: e}, with: {metric: single/accuracy}}",
    );
    let kinds = ["<script>alert(1)</script>", "\"><b>", "c"];
    let row = |n: usize| json!({"question": n, "completion": HOSTILE, "answer": "run", "confidence": n, "type": kinds[n % 3]});
    project.write_rows("r.jsonl", (0..12).map(row));
    project.run("");
    project
}

fn page(project: &Project, arguments: &str) -> String {
    assert_eq!(project.succeed(&format!("report p.yaml {arguments}")), "p.html\n");
    String::from_utf8(project.read("p.html")).unwrap()
}

#[test]
fn a_report_follows_from_the_kinds_of_results_and_shows_nothing_stale() {
    let project = project();
    let whole = page(&project, "");
    let parts = [
        "Comparisons",
        "Selection",
        "tokens per problem",
        "share of questions searched",
        "Grades",
        "pass@2 (ceiling)",
        "The loss by step, in training and in validation",
        "The reward by",
        "The KL from",
        "Worst rows",
        "Samples",
        "c ×3",
    ];
    assert_says(&whole, &parts);
    assert!(
        whole.contains("&lt;script&gt;") && !whole.contains("<script") && !whole.contains("NaN")
    );

    let partial = page(&project, "--set d.steps=3");
    assert!(partial.contains("left out: d.") && !partial.contains("The reward by"));
    project.write("p.html", "mine");
    assert_says(&project.fail("report p.yaml", 2), &["--overwrite"]);
}

#[test]
fn the_worst_rows_come_lowest_first_shortened_and_escaped() {
    let project = Project::new(
        "rows: {op: data.load, with: {source: r.jsonl}}
        graded: {op: eval.grade, inputs: {data: rows}, with: {grader: f1}}",
    );
    let row = |n: usize| {
        let completion = match n {
            100 => "red herring".to_owned(),
            200 => format!("{HOSTILE} {} the end", "long ".repeat(100_000)),
            _ => "red".to_owned(),
        };
        json!({"question": format!("question {n}?"), "completion": completion, "answer": "red"})
    };
    project.write_rows("r.jsonl", (0..300).map(row));
    project.run("");
    let page = page(&project, "");
    let worst = &page[page.find("Worst rows").unwrap()..page.find("<h2>Samples").unwrap()];
    assert_says(worst, &["the 2 lowest-scoring of 300 rows"]);
    let cards: Vec<&str> = worst.split("<article>").skip(1).collect();
    assert_eq!(cards.len(), 2);
    assert_says(
        cards[0],
        &["question 200?", "&lt;script&gt;", "left out", "the end", "<b>201</b>"],
    );
    assert_says(cards[1], &["question 100?", "red herring", "score <b>0.667</b>"]);
    assert!(page.len() < 50_000 && !page.contains("<script"));
}

#[test]
#[ignore = "needs Chromium and selenium, which .ci/run installs"]
fn in_a_browser_a_report_asks_for_nothing_runs_nothing_and_fits_a_phone() {
    let project = project();
    page(&project, "");
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser.py");
    let printed = finish(Command::new("python3").arg(script).arg(project.path("p.html")), 0).0;
    let views: Vec<Value> = serde_json::from_str(&printed).unwrap();
    assert_eq!(views.len(), 2);
    for view in views {
        assert_eq!([&view["console"], &view["requests"]], [&json!([]), &json!([])]);
        assert_eq!(
            [&view["title"], &view["active_elements"], &view["overflow"]],
            [&json!("p"), &json!(0), &json!(0)]
        );
        assert_says(view["text"].as_str().unwrap(), &[HOSTILE]);
    }
}
