use serde_json::{Value, json};

use crate::common::*;

fn training(with: &str, rows: impl IntoIterator<Item = Value>, more: &str) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         sft: {{op: train.sft, inputs: {{model: base, data: rows}}, with: {{{with}}}}}\n{more}"
    ));
    project.write_rows("rows.jsonl", rows);
    project
}

fn pairs(completions: &[&str]) -> Vec<Value> {
    completions
        .iter()
        .map(|completion| json!({"prompt": "Say: ", "completion": completion}))
        .collect()
}

fn weights(project: &Project, arguments: &str, stage: &str) -> Vec<u8> {
    project.read(project.run(arguments).output(stage, "model").join("adapter_model.safetensors"))
}

#[test]
fn overfitting_a_row_makes_generation_say_it_and_stop() {
    let chat = json!({"messages": [{"role": "user", "content": "Say"}, {"role": "assistant", "content": "hi there"}]});
    for (lora, row) in [("{targets: all-linear}", pairs(&["hi there"]).remove(0)), ("false", chat)]
    {
        let said =
            "said: {op: model.generate, inputs: {model: sft, data: rows}, with: {temperature: 0}}";
        let project = training(&format!("lr: 5e-3, epochs: 60, lora: {lora}"), [row], said);
        assert_eq!(project.run("").metric("said", "tokens"), 9.0);
        let row = project.rows("said").remove(0);
        assert_eq!([&row["completion"], &row["finish_reason"]], ["hi there", "stop"]);
    }
}

#[test]
fn a_step_is_the_mean_over_its_tokens_however_its_rows_are_batched() {
    let project = training("batch_size: 2, lr: 0.01", pairs(&["1", "123456789"]), "");
    assert!(
        weights(&project, "", "sft")
            == weights(&project, "--set sft.batch_size=1 --set sft.grad_accum=2", "sft")
    );
    let apart = "--set sft.batch_size=1 --set sft.lr=0 --set sft.shuffle=false";
    project.run(apart);
    let loss = |arguments: &str, step: usize| {
        project.rows(&format!("sft.log {arguments}"))[step]["loss"].as_f64().unwrap()
    };
    assert!((loss("", 0) - (2.0 * loss(apart, 0) + 10.0 * loss(apart, 1)) / 12.0).abs() < 1e-6);
}

#[test]
fn a_last_short_window_is_a_step_with_its_own_gradient() {
    let settings = "batch_size: 1, grad_accum: 4, shuffle: false, lr: 0";
    let [all, fifth] = [&["a", "b", "c", "d", "last"][..], &["last"]].map(|completions| {
        let project = training(settings, pairs(completions), "");
        project.run("");
        project.column("sft.log", "grad_norm")
    });
    assert_eq!(all, json!([all[0], fifth[0]]));
}

#[test]
fn rows_with_nothing_to_learn_are_counted_or_refused() {
    let long = json!({"prompt": "x".repeat(30), "completion": "y"});
    let project = training("max_length: 20", [pairs(&["hi"]).remove(0), long], "");
    assert_eq!(project.run("").metric("sft", "dropped"), 1.0);
    assert_says(&project.fail("run p.yaml --set sft.max_length=2", 1), &["raise `max_length`"]);
    assert_says(
        &project.fail("run p.yaml --set sft.lora.targets=c_attn", 1),
        &["`c_attn` matches no layer"],
    );
}

#[test]
fn a_loss_that_is_not_a_number_fails_the_stage_at_its_step() {
    let project = training("lr: 1e30, epochs: 5", pairs(&["hello"]), "");
    assert_says(&project.fail("run p.yaml", 1), &["at step 2 of 5", "lower `lr`"]);
    assert_eq!(project.plan("").with("stale"), "sft");
}

#[test]
fn one_byte_of_the_tokenizer_reruns_training() {
    let project = training("", pairs(&["hello"]), "");
    project.run("");
    project.write(
        "model/tokenizer.json",
        [project.read("model/tokenizer.json"), b"\n".to_vec()].concat(),
    );
    assert_eq!(project.run("").ran(), "base sft");
}

const REINFORCE: &str = "rloo: {op: train.rloo, inputs: {model: sft, data: rows}, with: &rl {grader: f1, steps: 3, max_new_tokens: 5, lr: 1e-3}}
    ppo: {op: train.ppo, inputs: {model: sft, data: rows}, with: *rl}
    paper: {op: train.ppo, inputs: {model: sft, data: rows}, with: {<<: *rl, objective: paper}}
    said: {op: model.generate, inputs: {model: ppo, data: rows}, with: {samples: 3, max_new_tokens: 9}}";

fn reinforcing() -> Project {
    let rows = ["b c", "b d", "c"]
        .map(|text| json!({"prompt": "Say: ", "completion": text, "answer": "b"}));
    training("lr: 5e-3, epochs: 30, lora: {targets: all-linear, dropout: 0.5}", rows, REINFORCE)
}

#[test]
fn every_result_is_the_same_bytes_on_one_thread_or_two() {
    let project = reinforcing();
    let [one, two] = [1, 2].map(|threads| {
        let arguments = format!("--threads {threads} --cache-dir cache{threads}");
        (
            ["sft", "rloo", "ppo", "paper"].map(|stage| weights(&project, &arguments, stage)),
            project.rows(&format!("said --cache-dir cache{threads}")),
        )
    });
    assert!(one == two);
    assert!(one.0[1..].iter().all(|weights| *weights != one.0[0]));
}

#[test]
fn an_adapter_with_dropout_enters_rl_as_its_own_reference() {
    let project = reinforcing();
    let still = &format!("--set rloo.lr=0 --set rloo.lora.dropout=0.5 {}", exact_precision());
    assert!(weights(&project, still, "rloo") == weights(&project, still, "sft"));
    for step in project.rows(&format!("rloo.log {still}")) {
        assert!(
            step["kl"].as_f64().unwrap().abs() < 1e-5
                && (step["ratio"].as_f64().unwrap() - 1.0).abs() < 1e-5,
            "{step}"
        );
    }
    let columns = [
        "reward",
        "kl",
        "entropy",
        "length",
        "clip_fraction",
        "explained_variance",
        "ppo.rollouts",
        "Say:",
    ];
    assert_says(&project.succeed(&format!("show p.yaml ppo {}", exact_precision())), &columns);
}

#[test]
fn a_reward_model_learns_from_the_answer_on_the_datas_scale_and_can_be_a_grader() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         reward: {op: train.reward, inputs: {model: base, data: rows}}
         graded: {op: eval.grade, inputs: {data: rows, reward: reward}, with: {by: completion}}
         rloo: {op: train.rloo, inputs: {model: base, data: rows, reward: reward}, with: {steps: 1, max_new_tokens: 4}}",
    );
    let answers = (0..60).flat_map(|n| [("good", 90), ("bad", 10)].map(|(text, score)| json!({"prompt": format!("{n}<eos>?"), "completion": text, "score": score})));
    project.write_rows("rows.jsonl", answers);
    let report = project.run("");
    assert!(
        report.metric("reward", "r2") > 0.8 && report.metric("reward", "baseline_rmse") == 40.0
    );
    assert!(
        report.metric("graded", "good/score") > 80.0 && report.metric("graded", "bad/score") < 20.0
    );
    assert!(report.metric("rloo", "reward") > 1.0);
}

#[test]
fn a_last_rl_update_that_ruins_the_model_fails_the_stage() {
    let project = reinforcing();
    let error = project
        .fail("run p.yaml ppo --set ppo.lr=1e30 --set ppo.steps=1 --set ppo.ppo_epochs=1", 1);
    assert_says(&error, &["step 1 of 1", "lower `lr`"]);
}
