//! A run that is stopped, at any moment, goes on to the bytes of one that was not.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::{Duration, Instant};

use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use crate::common::running::Running;
use crate::common::*;

const OFTEN: &str = "--checkpoint-every 0s";
/// Only there is a sample's rounding independent of the rows that share its batch.
const CPU: &str = "--device cpu";

fn project() -> Project {
    let rl = "steps: 12, batch_size: 3, max_new_tokens: 8, lr: 1e-2, grader: reward";
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: r.jsonl}}}}
        sft: {{op: train.sft, inputs: {{model: base, data: rows, validation: rows}}, with: {{epochs: 6, batch_size: 5, lr: 1e-2, lora: {{dropout: 0.2}}}}}}
        whole: {{op: train.sft, inputs: {{model: base, data: rows}}, with: {{epochs: 2, lr: 1e-3, lora: false}}}}
        reward: {{op: train.reward, inputs: {{model: sft, data: rows}}, with: {{epochs: 12, hidden: [8], patience: 6}}}}
        rloo: {{op: train.rloo, inputs: {{model: sft, data: rows, reward: reward}}, with: {{{rl}}}}}
        ppo: {{op: train.ppo, inputs: {{model: rloo, data: rows, reward: reward}}, with: {{{rl}, ppo_epochs: 2}}}}
        grpo: {{op: train.grpo, inputs: {{model: sft, data: rows, reward: reward}}, with: {{{rl}, revisit: 0.5}}}}
        dpo: {{op: train.dpo, inputs: {{model: sft, data: rows}}, with: {{epochs: 3, lr: 1e-2}}}}
        searched: {{op: eval.strategies, inputs: {{model: sft, data: problems}}, with: {{max_new_tokens: 12, strategies: [revise, {{use: tree_search, max_expansions: 4}}]}}}}
        said: {{op: model.generate, inputs: {{model: ppo, data: rows}}, with: {{samples: 12, max_new_tokens: 40}}}}
        graded: {{op: eval.grade, inputs: {{data: said, reward: reward}}}}
        problems: {{op: data.sample, inputs: {{data: rows}}, with: {{count: 12}}}}
        eval: {{op: eval.strategies, inputs: {{model: ppo, data: problems}}, with: {{max_new_tokens: 24}}}}"
    ));
    let row = |n: usize| json!({"prompt": format!("{n}?"), "completion": "ab".repeat(n % 5), "score": n % 5, "chosen": "a", "rejected": "b", "nums": [n, 2], "target": n});
    project.write_rows("r.jsonl", (0..24).map(row));
    project
}

/// The hash of every output, and every metric that is no timing.
fn results(project: &Project, arguments: &str) -> BTreeMap<String, Value> {
    let number =
        project.succeed(&format!("run p.yaml --json {arguments}")).parse::<Value>().unwrap()["run"]
            .clone();
    let run: Value = project.succeed(&format!("runs {number} --json")).parse().unwrap();
    let stages = run["stages"].as_array().unwrap().iter().map(|stage| {
        let mut metrics = stage["metrics"].as_object().unwrap().clone();
        metrics.retain(|name, _| !name.ends_with("per_second"));
        (stage["name"].to_string(), json!([stage["outputs"], metrics]))
    });
    stages.collect()
}

fn checkpoints(project: &Project) -> Vec<PathBuf> {
    project.files("cache/v1/partial")
}

fn empty_the_cache(project: &Project) {
    std::fs::remove_dir_all(project.path("cache")).unwrap();
}

fn kill_at_random(moments: u64) {
    let (project, start) = (project(), Instant::now());
    project.run(&format!("{OFTEN} {CPU}"));
    let length = start.elapsed();
    empty_the_cache(&project);
    let undisturbed = results(&project, CPU);
    let (mut rng, mut killed, mut resumed) = (rand_chacha::ChaCha8Rng::seed_from_u64(0), 0, 0);
    while killed < moments {
        empty_the_cache(&project);
        let mut command = project.command(&format!("run p.yaml {OFTEN} {CPU}"));
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        std::thread::sleep(length.mul_f64(rng.random()));
        child.kill().unwrap();
        killed += u64::from(child.wait().unwrap().code().is_none());
        resumed += u64::from(!checkpoints(&project).is_empty());
        assert_eq!(results(&project, CPU), undisturbed, "after kill {killed}");
        project.succeed("cache verify");
        assert!(checkpoints(&project).is_empty() && project.files("cache/v1/scratch").is_empty());
    }
    assert!(resumed * 4 >= moments, "only {resumed} kills left work to go on from");
}

#[test]
fn a_kill_at_a_few_moments_changes_no_byte() {
    kill_at_random(8);
}

#[test]
#[ignore = "takes minutes"]
fn a_kill_at_200_moments_changes_no_byte() {
    kill_at_random(200);
}

/// Has 400 steps in each epoch, and is sent `signal` once a checkpoint holds more than that.
fn stopped_in_epoch_two(signal: &str) -> Project {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 2, batch_size: 1, lora: {dropout: 0.3}}}",
    );
    project.write_rows("r.jsonl", (0..400).map(|n| json!({"text": format!("row {n}")})));
    let running = Running::until(&project, OFTEN, "running  sft");
    let is_there = |file: &PathBuf| {
        std::fs::read(file)
            .is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains("\"epoch\":2"))
    };
    while !checkpoints(&project).iter().any(is_there) {
        assert!(
            project.files("cache/latest/p/sft").is_empty(),
            "it ended before it could be stopped"
        );
    }
    running.signal(signal);
    running.finish(if signal == "KILL" { -1 } else { 130 });
    project
}

#[test]
fn training_goes_on_from_the_middle_of_epoch_two_with_dropout_on() {
    let project = stopped_in_epoch_two("TERM");
    assert_says(project.plan("").reason("sft"), &["goes on from where it stopped"]);
    let said = finish(&mut project.command("run p.yaml"), 0).1;
    let step: usize =
        said.split("going on after step ").nth(1).unwrap().lines().next().unwrap().parse().unwrap();
    assert!((401..800).contains(&step));
    assert!(checkpoints(&project).is_empty());
    assert_eq!(results(&project, ""), results(&project, "--force sft"));
}

#[test]
fn the_best_weights_and_the_patience_count_survive_an_interrupt() {
    // Training makes the held-out completion ever less likely, so the best step is an early one.
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        held_out: {op: data.load, with: {source: v.jsonl}}
        sft: {op: train.sft, inputs: {model: base, data: rows, validation: held_out}, with: {max_steps: 1000, validate_every: 2, keep: best, patience: 60, lr: 1e-2, warmup: 0}}",
    );
    project.write_rows("r.jsonl", [json!({"prompt": "?", "completion": "aaa"})]);
    project.write_rows("v.jsonl", [json!({"prompt": "?", "completion": "bcd"})]);
    let whole = project.run(CPU);
    let best_step = whole.metric("sft", "best_step") as usize;
    assert_eq!(project.rows("sft.log").len(), best_step + 120);
    let undisturbed = results(&project, CPU);
    empty_the_cache(&project);

    let running = Running::until(&project, &format!("{OFTEN} {CPU}"), "running  sft");
    let later_step = format!("\"step\":{},", best_step + 4);
    let is_past_the_best = |file: &PathBuf| {
        std::fs::read(file).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(&later_step))
    };
    while !checkpoints(&project).iter().any(is_past_the_best) {
        assert!(
            project.files("cache/latest/p/sft").is_empty(),
            "it ended before it could be stopped"
        );
    }
    running.signal("INT");
    running.finish(130);
    let said = finish(&mut project.command(&format!("run p.yaml {CPU}")), 0).1;
    assert_says(&said, &["going on after step"]);
    assert_eq!(results(&project, CPU), undisturbed);
}

#[test]
fn a_checkpoint_that_is_damaged_or_another_keys_is_not_used() {
    let project = stopped_in_epoch_two("KILL");
    let other = project.plan("--set sft.lr=0.1").0["sft"]["key"].as_str().unwrap().to_owned();
    for file in checkpoints(&project) {
        let mut bytes = std::fs::read(&file).unwrap();
        project.write(
            &format!("cache/v1/partial/{other}/{}", file.file_name().unwrap().display()),
            &bytes,
        );
        *bytes.last_mut().unwrap() ^= 1;
        std::fs::write(file, bytes).unwrap();
    }
    for arguments in ["", "--set sft.lr=0.1"] {
        let said = finish(&mut project.command(&format!("run p.yaml {arguments}")), 0).1;
        assert!(said.contains("ran  sft") && !said.contains("going on after"), "{said}");
    }
}

#[test]
fn an_interrupt_saves_a_checkpoint_although_none_is_due() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 100000000}}",
    );
    project.write_rows("r.jsonl", [json!({"text": "a row"})]);
    // Until it has begun to train there is nothing to save, and it leaves at once.
    let saved = (0..8).any(|attempt| {
        let running = Running::until(&project, "--checkpoint-every 1h", "running  sft");
        std::thread::sleep(Duration::from_millis(50 << attempt));
        running.signal("INT");
        running.finish(130).1.contains("saving a checkpoint")
    });
    assert!(saved && checkpoints(&project).len() == 1);
    assert_says(&project.succeed("runs"), &["unfinished"]);
    project.succeed("cache gc --current");
    assert_eq!(checkpoints(&project).len(), 1);
    project.succeed("cache gc --current --older-than 0s");
    assert!(checkpoints(&project).is_empty());
}

#[test]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
fn a_running_stage_shows_its_log_and_a_hangup_saves_a_checkpoint_that_force_discards() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 100000000}}",
    );
    project.write_rows("r.jsonl", [json!({"text": "a row"})]);
    // A signal that the tests' own parent ignores would be ignored here too.
    let train_and_hang_up = |arguments: &str| {
        let mut command = std::process::Command::new("env");
        command
            .args(["--default-signal=HUP", env!("CARGO_BIN_EXE_tunegraph")])
            .current_dir(project.path(""));
        command.args(format!("run p.yaml --cache-dir cache {arguments}").split_whitespace());
        let running = Running::command_until(&mut command, "running  sft");
        let show = || finish(&mut project.command("show p.yaml sft"), 1);
        wait_until("a log", || show().0.contains("loss"));
        assert_says(&show().1, &["`sft` is running now"]);
        assert_eq!(project.plan("").reason("sft"), "it is running now");
        running.signal("HUP");
        running.finish(130).1
    };
    assert_says(&train_and_hang_up(""), &["saving a checkpoint"]);
    assert_says(project.plan("").reason("sft"), &["goes on from where it stopped"]);
    assert!(!train_and_hang_up("--force sft").contains("going on after"));
    assert_says(&train_and_hang_up("--force sft"), &["going on after"]);
}

#[test]
fn generation_keeps_its_finished_rows() {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.jsonl}}
        said: {op: model.generate, inputs: {model: base, data: rows}, with: {max_new_tokens: 60}}",
    );
    project.write_rows("r.jsonl", (0..3000).map(|n| json!({"prompt": n})));
    let running = Running::until(&project, CPU, "running  said");
    while checkpoints(&project).iter().all(|file| file.metadata().unwrap().len() < 20_000) {
        assert!(
            project.files("cache/latest/p/said").is_empty(),
            "it ended before it could be stopped"
        );
    }
    running.signal("KILL");
    running.finish(-1);
    assert_says(
        &finish(&mut project.command(&format!("run p.yaml {CPU}")), 0).1,
        &["of 3000 samples from before"],
    );
    assert_eq!(results(&project, ""), results(&project, &format!("--force said {CPU}")));
}
