//! Preference pairs, and DPO on them.

use serde_json::{Value, json};

use crate::common::*;

const LOAD: &str = "rows: {op: data.load, with: {source: rows.jsonl}}";

fn tuning(with: &str, rows: impl IntoIterator<Item = Value>) -> Project {
    let project = Project::with_model(&format!(
        "{LOAD}
         dpo: {{op: train.dpo, inputs: {{model: base, data: rows}}, with: {{{with}}}}}"
    ));
    project.write_rows("rows.jsonl", rows);
    project
}

#[test]
fn a_pair_is_the_best_and_the_worst_sample_of_one_prompt() {
    let project =
        Project::new(&format!("{LOAD}\npairs: {{op: data.pairs, inputs: {{data: rows}}}}"));
    let samples = [
        ("a", "fair", json!(0.5)),
        ("b", "same", json!(1)),
        ("a", "good", json!(1)),
        ("a", "unscored", Value::Null),
        ("a", "bad", json!(0)),
        ("b", "alike", json!(1)),
    ];
    let row = |(prompt, text, score)| json!({"prompt": prompt, "completion": text, "score": score});
    project.write_rows("rows.jsonl", samples.map(row));
    let report = project.run("");
    assert_eq!(["unpaired", "dropped"].map(|name| report.metric("pairs", name)), [1.0, 1.0]);
    assert_eq!(
        project.rows("pairs"),
        [
            json!({"prompt": "a", "chosen": "good", "rejected": "bad", "chosen_score": 1.0, "rejected_score": 0.0})
        ]
    );
    assert_eq!(project.run("--set pairs.margin=1").metric("pairs", "rows"), 0.0);
}

#[test]
fn dpo_starts_at_log_2_and_learns_the_preference() {
    let pair = |n: usize| json!({"prompt": format!("{n}?"), "chosen": "yes", "rejected": "no"});
    let project = tuning("lr: 1e-2, epochs: 20, lora: {targets: all-linear}", (0..8).map(pair));
    let report = project.run("");
    assert!((project.rows("dpo.log")[0]["loss"].as_f64().unwrap() - 2f64.ln()).abs() < 1e-5);
    assert!(report.metric("dpo", "loss") < 0.4 && report.metric("dpo", "accuracy") == 1.0);
}

#[test]
fn every_shape_of_a_conversation_gives_the_same_model() {
    let turn = |role: &str, text: &str| json!({"role": role, "content": text});
    let [asked, good, bad] =
        [turn("user", "Hi"), turn("assistant", "yes"), turn("assistant", "no")];
    let shapes = [
        json!({"prompt": [asked], "chosen": [good], "rejected": [bad]}),
        json!({"prompt": [asked], "chosen": "yes", "rejected": "no"}),
        json!({"prompt": "Hi", "chosen": [good], "rejected": [bad]}),
        json!({"prompt": "Hi", "chosen": [asked, good], "rejected": [asked, bad]}),
        json!({"prompt": [asked], "chosen": [asked, good], "rejected": [asked, bad]}),
        json!({"chosen": [asked, good], "rejected": [asked, bad]}),
    ];
    let models = shapes.map(|row| {
        let project = tuning("lr: 1e-2", [row]);
        project.read(project.run("").output("dpo", "model").join("adapter_model.safetensors"))
    });
    assert!(models.iter().all(|model| *model == models[0]));
}

#[test]
fn a_pair_that_says_nothing_is_counted_or_refused() {
    let pair = |rejected| json!({"prompt": "Say: ", "chosen": "yes", "rejected": rejected});
    let project = tuning("", ["no", "yes"].map(pair));
    assert_eq!(project.run("").metric("dpo", "dropped"), 1.0);
    assert_says(
        &project.fail("run p.yaml --set dpo.max_length=3", 1),
        &["that differ within 3 tokens"],
    );
    project.write_rows("rows.jsonl", [json!({"prompt": "Say: ", "completion": "yes"})]);
    assert_says(&project.fail("run p.yaml", 1), &["row 1 of `rows`", "`chosen`"]);
}
