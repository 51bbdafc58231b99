use serde_json::json;

use crate::common::*;

#[test]
fn a_grader_reads_a_number_as_its_text() {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         graded: {op: eval.grade, inputs: {data: rows}, with: {grader: exact}}",
    );
    project.write_rows(
        "rows.jsonl",
        [json!(4), json!("4b")].map(|answer| json!({"answer": answer, "completion": "4"})),
    );
    assert_eq!(project.run("").metric("graded", "score"), 0.5);
    assert_eq!(
        project.rows("graded")[1],
        json!({"answer": "4b", "completion": "4", "score": 0.0, "correct": false})
    );
}

#[test]
fn a_difference_is_paired_by_problem_and_named_by_stage() {
    let stages = "before: {op: data.load, with: {source: before.jsonl}}
        after: {op: data.load, with: {source: after.jsonl}}
        compare: {op: eval.compare, inputs: {results: [before, after]}}";
    let project = Project::new(stages);
    project.write_rows("before.jsonl", (1..=9).map(|n| json!({"question": n, "score": 10 * n})));
    project.write_rows(
        "after.jsonl",
        (1..=9).rev().map(|n| json!({"question": n, "score": 10 * n + 1})),
    );
    let report = project.run("");
    let figures = ["mean", "difference_low", "difference_high", "relative"]
        .map(|name| report.metric("compare", &format!("after/{name}")));
    assert_eq!(figures, [51.0, 1.0, 1.0, 0.02]);
    project.pipeline(&stages.replace("after:", "later:").replace("after]", "later]"));
    assert_says(&project.succeed("run p.yaml"), &["later", "1.000 [1.000, 1.000]"]);
}

#[test]
fn strategies_share_samples_and_do_not_depend_on_each_other() {
    let project = Project::with_model(
        "problems: {op: countdown.generate, with: {count: 3}}
         prompts: {op: data.map, inputs: {data: problems}, with: {columns: {prompt: 'Make {{ target }}'}}}
         all: {op: eval.strategies, inputs: {model: base, data: prompts}, with: {max_new_tokens: 6}}
         one: {op: eval.strategies, inputs: {model: base, data: prompts}, with: {max_new_tokens: 6, strategies: single}}",
    );
    let report = project.run("");
    let rows = project.rows("all");
    assert_eq!(Vec::from_iter(rows.iter().step_by(8).cloned()), project.rows("one"));
    assert_eq!((rows.len(), &rows[0]["completion"]), (24, &rows[1]["completion"]));
    let alone = ["rerank", "self_consistency", "confidence_temperature", "alt_verifier"]
        .map(|name| report.metric("all", &format!("{name}/tokens")));
    assert!(report.metric("all", "tokens") < 3.0 * alone.iter().sum::<f64>());
}

#[test]
fn a_grader_leaves_no_verdict_of_an_earlier_one() {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         graded: {op: eval.grade, inputs: {data: rows}, with: {grader: f1}}",
    );
    project.write_rows("rows.jsonl", [json!({"answer": "x", "completion": "y", "correct": true})]);
    project.run("");
    assert_eq!(project.rows("graded"), [json!({"answer": "x", "completion": "y", "score": 0.0})]);
}

#[test]
fn a_model_that_has_learned_a_trace_solves_it_with_every_new_strategy() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         traces: {op: countdown.traces, inputs: {data: rows}, with: {order: greedy}}
         sft: {op: train.sft, inputs: {model: base, data: traces}, with: {lr: 5e-3, epochs: 200, lora: false}}
         scored: {op: data.load, with: {source: scored.jsonl}}
         reward: {op: train.reward, inputs: {model: base, data: scored}, with: {epochs: 1}}
         eval: {op: eval.strategies, inputs: {model: sft, data: rows, reward: reward}, with: {strategies: [revise, tree_search, learned_verifier], pass_at: [1, 3], token_budgets: [8, 999]}}",
    );
    project.write_rows("rows.jsonl", [json!({"prompt": "Go: ", "nums": [9, 5, 2], "target": 6})]);
    project.write_rows(
        "scored.jsonl",
        (0..9).map(|n| json!({"prompt": n, "completion": "a", "score": n})),
    );
    let report = project.run("");
    assert_eq!(project.column("eval", "expression"), json!(vec!["9-5+2"; 3]));
    assert_eq!(project.column("eval", "verifier_calls"), json!([1, 2, 0]));
    assert_eq!(project.column("eval", "operations"), json!(vec!["sums"; 3]));
    assert_eq!(project.column("eval.budgets", "accuracy"), json!([0.0, 1.0, 0.0, 1.0, 0.0, 1.0]));
    assert_eq!(report.metric("eval", "pass@3"), 1.0);
    let [one, five, eight] = ["learned_verifier", "revise", "tree_search"]
        .map(|name| report.metric("eval", &format!("{name}/guess_accuracy")));
    assert!(0.0 < one && one < five && five < eight && eight < 0.6);

    let mistake = |strategies: &str| {
        project.fail(&format!("check p.yaml --set eval.strategies={strategies}"), 2)
    };
    assert_says(&mistake("rerank"), &["no strategy would use the input `reward`"]);
    assert_says(
        &mistake("{\"use\":\"learned_verifier\",\"max_expansions\":2}"),
        &["no use for `max_expansions`"],
    );
}

#[test]
fn revising_past_the_models_context_is_no_error() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         eval: {op: eval.strategies, inputs: {model: base, data: rows}, with: {strategies: {use: revise, samples: 9}, max_new_tokens: 4}}",
    );
    project.write_rows("rows.jsonl", [json!({"prompt": "Go: ", "nums": [9, 5, 2], "target": 6})]);
    let long =
        format!("--set eval.strategies={}", json!({"use": "revise", "feedback": "x".repeat(9000)}));
    assert!(project.run(&long).metric("eval", "revise/tokens") <= 4.0);
    assert!(project.run("").metric("eval", "revise/tokens") > 4.0);
}
