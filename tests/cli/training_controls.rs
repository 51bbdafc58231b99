//! How long SFT and DPO train and which weights they keep, and GRPO's variants.

use serde_json::{Value, json};

use crate::common::*;

/// Has the stage `tuned`, whose three training rows contradict its validation row.
fn overfitting(op: &str, with: &str) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         held_out: {{op: data.load, with: {{source: held_out.jsonl}}}}
         tuned: {{op: {op}, inputs: {{model: base, data: rows, validation: held_out}}, with: {{batch_size: 1, {with}}}}}"
    ));
    let row = |good: &str, bad: &str| json!({"prompt": "?", "completion": good, "chosen": good, "rejected": bad});
    project.write_rows("rows.jsonl", ["aaa", "aaaa", "aaaaa"].map(|good| row(good, "bcd")));
    project.write_rows("held_out.jsonl", [row("bcd", "aaa")]);
    project
}

fn model_files(project: &Project, report: &Report, stage: &str) -> Vec<Vec<u8>> {
    let files = project.files(report.output(stage, "model").to_str().unwrap());
    assert!(!files.is_empty());
    files.iter().map(|file| project.read(file)).collect()
}

fn validated_steps(log: &[Value]) -> Value {
    let validated = log.iter().filter(|row| row["validation_loss"].is_number());
    validated.map(|row| row["step"].clone()).collect()
}

#[test]
fn max_steps_replaces_epochs_and_validating_changes_no_weight() {
    let project = overfitting("train.sft", "epochs: 2, lr: 1e-2, lora: {dropout: 0.2}");
    let two_epochs = project.run("");
    assert!(two_epochs.0["tuned"]["metrics"].get("best_step").is_none());
    let weights = model_files(&project, &two_epochs, "tuned");
    let six_steps = "--set tuned.epochs=9 --set tuned.max_steps=6 --set tuned.validate_every=4";
    assert!(weights == model_files(&project, &project.run(six_steps), "tuned"));
    assert_eq!(validated_steps(&project.rows(&format!("tuned.log {six_steps}"))), json!([4, 6]));

    project.run("--set tuned.max_steps=7");
    let log = "tuned.log --set tuned.max_steps=7";
    assert_eq!(project.column(log, "epoch"), json!([1, 1, 1, 2, 2, 2, 3]));
    assert_eq!(validated_steps(&project.rows(log)), json!([3, 6, 7]));
}

#[test]
fn the_best_model_is_that_of_a_run_that_ends_at_the_best_step() {
    for (op, lora) in [("train.sft", "true"), ("train.sft", "false"), ("train.dpo", "true")] {
        let project = overfitting(
            op,
            &format!(
                "lora: {lora}, lr: 5e-3, schedule: constant, warmup: 0, max_steps: 50, \
                 validate_every: 2, keep: best, patience: 2"
            ),
        );
        let report = project.run("");
        let best_step = report.metric("tuned", "best_step") as usize;
        let log = project.rows("tuned.log");
        assert_eq!(log.len(), best_step + 4);
        let losses = log.iter().filter_map(|row| row["validation_loss"].as_f64());
        assert_eq!(report.metric("tuned", "validation_loss"), losses.fold(f64::MAX, f64::min));
        let note = format!("stopped early after step {} of 50", log.len());
        assert_says(&report.0["tuned"].to_string(), &[&note]);

        let best = model_files(&project, &report, "tuned");
        let last = project.run("--set tuned.keep=last");
        assert_eq!(last.metric("tuned", "validation_loss"), log[log.len() - 1]["validation_loss"]);
        assert!(best != model_files(&project, &last, "tuned"));
        let short =
            project.run(&format!("--set tuned.keep=last --set tuned.max_steps={best_step}"));
        assert!(best == model_files(&project, &short, "tuned"), "{op} with `lora: {lora}`");
    }
}

#[test]
fn a_control_with_too_few_validations_gets_a_note() {
    let project = overfitting("train.sft", "");
    let has_note = |arguments: &str| {
        project.run(arguments).0["tuned"].to_string().contains("too few validations")
    };
    assert!(has_note("--set tuned.keep=best"));
    assert!(has_note("--set tuned.patience=2 --set tuned.validate_every=1"));
    assert!(!has_note("--set tuned.keep=best --set tuned.epochs=2"));
}

#[test]
fn check_refuses_controls_that_cannot_work() {
    for op in ["train.sft", "train.dpo"] {
        let project = Project::with_model(&format!(
            "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
             tuned: {{op: {op}, inputs: {{model: base, data: rows}}, with: {{max_steps: 2, keep: last}}}}"
        ));
        project.write("rows.jsonl", "");
        project.succeed("check p.yaml");
        let error = |name: &str, value: &str| {
            project.fail(&format!("check p.yaml --set tuned.{name}={value}"), 2)
        };
        for (name, value) in [("keep", "best"), ("patience", "2"), ("validate_every", "2")] {
            assert_says(&error(name, value), &[&format!("`{name}` needs the input `validation`")]);
        }
        for name in ["max_steps", "patience", "validate_every"] {
            assert_says(&error(name, "0"), &[name, "at least 1"]);
        }
    }
}

/// Has the stage `grpo`, whose samples differ in score, and often reach `max_new_tokens`.
fn grpo() -> Project {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {lr: 5e-3, epochs: 30, lora: {targets: all-linear}}}
         grpo: {op: train.grpo, inputs: {model: sft, data: rows}, with: {grader: f1, steps: 1, batch_size: 2, samples: 8, max_new_tokens: 4, lr: 1e-2, grpo_epochs: 3, clip: 0.02}}",
    );
    let row = |text| json!({"prompt": "?", "completion": text, "answer": "b"});
    project.write_rows("rows.jsonl", ["b", "b c d", "c"].map(row));
    project
}

#[test]
fn each_variant_of_grpo_trains_another_model() {
    let project = grpo();
    let model = |setting: &str| {
        model_files(&project, &project.run(&format!("--set grpo.{setting}")), "grpo")
    };
    let mut models = vec![model("clip_high=null")];
    assert!(models[0] == model("clip_high=0.02"));
    for setting in [
        "clip_high=0.5",
        "scale_rewards=batch",
        "scale_rewards=none",
        "average=constant",
        "mask_truncated=true",
    ] {
        let variant = model(setting);
        assert!(!models.contains(&variant), "{setting}");
        models.push(variant);
    }
}

#[test]
fn grpo_says_so_when_every_sample_is_masked() {
    let project = grpo();
    let arguments = "--set grpo.mask_truncated=true --set grpo.max_new_tokens=1 --set grpo.top_k=1";
    let report = project.run(arguments);
    assert_says(
        &report.0["grpo"].to_string(),
        &["left out 100% of the samples; raise `max_new_tokens`", "no step updated the model"],
    );
    assert_eq!(project.column(&format!("grpo.log {arguments}"), "masked_share"), json!([1.0]));
    assert!(model_files(&project, &report, "grpo") == model_files(&project, &report, "sft"));
}
