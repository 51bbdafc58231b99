//! `train.distill`, between two tiny models of different families.

use serde_json::{Value, json};

use crate::common::*;

/// The teacher has learnt capitals. The rows of `prompts` have no completions.
fn project() -> Project {
    let project = Project::with_model(
        "other: {op: model.load, with: {source: ./other}}
         upper: {op: data.load, with: {source: rows.jsonl}}
         prompts: {op: data.load, with: {source: prompts.jsonl}}
         teacher: {op: train.sft, inputs: {model: other, data: upper}, with: &fit {lr: 1e-2, epochs: 80, lora: {targets: all-linear}}}
         given: {op: train.distill, inputs: {model: base, teacher: teacher, data: upper, validation: upper}, with: {<<: *fit, temperature: 2}}
         own: {op: train.distill, inputs: {model: given, teacher: teacher, data: prompts, validation: prompts}, with: {epochs: 3, on_policy: true, max_new_tokens: 6}}
         said: {op: model.generate, inputs: {model: own, data: prompts}, with: {temperature: 0, max_new_tokens: 6}}",
    );
    // Its vocabulary is padded further than the student's.
    let mut config = tiny::config("llama");
    config["vocab_size"] = 120.into();
    tiny::write(&project.path("other"), &config);
    let words = ["cat", "dog", "owl", "bee"];
    project.write_rows(
        "rows.jsonl",
        words.map(|word| json!({"prompt": format!("{word}:"), "completion": word.to_uppercase()})),
    );
    project.write_rows("prompts.jsonl", words.map(|word| json!({"prompt": format!("{word}:")})));
    project
}

#[test]
fn a_student_learns_what_its_teacher_knows_from_given_completions_and_from_its_own() {
    let project = project();
    let report = project.run("");
    let first_loss = project.column("given.log", "loss")[0].as_f64().unwrap();
    assert!(report.metric("given", "validation_loss") < first_loss / 10.0);
    assert_eq!(project.column("said", "completion"), json!(["CAT", "DOG", "OWL", "BEE"]));

    // An untrained student rambles to the limit, where the placeholder would have two tokens a row.
    let untrained = "--set given.lr=0 --set own.lr=1e-2";
    project.run(&format!("own {untrained}"));
    let log = project.rows(&format!("own.log {untrained}"));
    assert!(log[0]["target_tokens"].as_u64().unwrap() > 16);
    assert!(log[0]["teacher_cross_entropy"] != log[1]["teacher_cross_entropy"]);
}

#[test]
fn a_teacher_with_another_tokenizer_is_refused() {
    let project = project();
    let mut tokenizer: Value =
        serde_json::from_slice(&project.read("other/tokenizer.json")).unwrap();
    let vocab = &mut tokenizer["model"]["vocab"];
    (vocab["a"], vocab["b"]) = (vocab["b"].clone(), vocab["a"].clone());
    project.write("other/tokenizer.json", tokenizer.to_string());
    let error = project.fail("run p.yaml given --set teacher.epochs=1", 1);
    assert_says(&error, &["differ in their `vocab`", "`train.sft` on the teacher's samples"]);
}

#[test]
fn the_shipped_pipeline_compares_distillation_with_sft() {
    let project = Project::with_model("");
    project.write("p.yaml", include_str!("../../pipelines/distill.yaml"));
    project.write(
        "data/tickets.csv",
        "text,label\n".to_owned()
            + &String::from_iter((0..20).map(|n| format!("t{n},l{}\n", n % 2))),
    );
    let report = project.run("--set model=./model --set teacher=./model --set epochs=1");
    for arm in ["base", "teacher", "sft", "distilled"] {
        assert!(report.metric(&format!("eval@by={arm}"), "accuracy").is_finite());
    }
}
