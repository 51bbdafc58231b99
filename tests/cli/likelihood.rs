//! `model.score` and `eval.choices`.

use serde_json::{Value, json};

use crate::common::*;

const CHOICES: [&str; 3] = ["red", "reddish", "a green one"];

fn scoring(op: &str, rows: impl IntoIterator<Item = Value>) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         scored: {{op: {op}, inputs: {{model: base, data: rows}}}}"
    ));
    project.write_rows("rows.jsonl", rows);
    project
}

fn numbers(list: &Value) -> Vec<f64> {
    serde_json::from_value(list.clone()).unwrap()
}

/// Sharing a prompt between choices, or a few-shot prefix between rows, must change no result.
#[test]
fn a_choice_has_the_log_probability_that_it_has_when_scored_alone() {
    const EXACT: &str = "--set base.precision=f32";
    let prefix = "Sky: blue\nGrass: green\n".repeat(16);
    let prompts = Vec::from_iter((0..12).map(|n| format!("{prefix}Thing {}:", n * 7919)));
    let rows = prompts.iter().map(|prompt| json!({"prompt": prompt, "choices": CHOICES}));
    let together = scoring("eval.choices", rows);
    together.run(EXACT);
    let answered = together.rows(&format!("scored {EXACT}"));
    for (row, choice) in [(0, 0), (5, 1), (11, 2)] {
        let completion = format!(" {}", CHOICES[choice]);
        let alone =
            scoring("model.score", [json!({"prompt": prompts[row], "completion": completion})]);
        alone.run(EXACT);
        let expected = numbers(&alone.column(&format!("scored {EXACT}"), "logprob"))[0];
        let shared = numbers(&answered[row]["logprobs"])[choice];
        assert!((shared - expected).abs() < 1e-3, "{shared} against {expected}");
    }
    assert!(answered[0].get("correct").is_none());
}

#[test]
fn an_answer_is_a_choices_text_or_its_index() {
    for answers in [json!(CHOICES), json!([0, 1, 2])] {
        let row = |answer| json!({"prompt": "It is", "choices": CHOICES, "answer": answer});
        let project = scoring("eval.choices", answers.as_array().unwrap().iter().map(row));
        let report = project.run("");
        for name in ["accuracy", "accuracy_norm"] {
            assert!((report.metric("scored", name) - 1.0 / 3.0).abs() < 1e-12, "{name}");
        }
        for (index, row) in project.rows("scored").iter().enumerate() {
            assert_eq!(row["correct"], row["prediction"] == CHOICES[index]);
        }
    }
    let wrong =
        scoring("eval.choices", [json!({"prompt": "?", "choices": CHOICES, "answer": "blue"})]);
    assert_says(&wrong.fail("run p.yaml", 1), &["row 1", "blue"]);
}

#[test]
fn every_token_of_a_text_longer_than_the_context_is_scored_once() {
    let project = scoring("model.score", [json!({"text": "abc ".repeat(300)})]);
    let report = project.run("");
    assert_eq!(project.column("scored", "tokens"), json!([1200]));
    let nats = -numbers(&project.column("scored", "logprob"))[0] / 1200.0;
    assert!((report.metric("scored", "perplexity").ln() - nats).abs() < 1e-9);
    assert!((report.metric("scored", "bits_per_byte") - nats / 2f64.ln()).abs() < 1e-9);
}
