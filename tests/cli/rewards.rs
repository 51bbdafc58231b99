//! Graders as the reward of RLOO, GRPO and PPO.

use serde_json::json;

use crate::common::server::{Reply, Server};
use crate::common::*;

const TRAINERS: [&str; 3] = ["train.rloo", "train.grpo", "train.ppo"];

/// Has the stage `tuned`. `inputs` and `with` add to its own.
fn training(op: &str, inputs: &str, with: &str, more_stages: &str) -> Project {
    let project = Project::with_model(&format!(
        "rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         tuned: {{op: {op}, inputs: {{model: base, data: rows, {inputs}}}, with: {{batch_size: 2, samples: 8, max_new_tokens: 6, {with}}}}}
         {more_stages}"
    ));
    project.write_rows("rows.jsonl", ["a", "b"].map(|name| json!({"prompt": name, "name": name})));
    project
}

#[test]
fn every_trainer_raises_a_users_reward_and_logs_each_part() {
    let grader = "[{use: expression, name: letters, score: \"completion | regex_findall('[a-z]') | length\"}, \
                  {use: regex, name: digit, pattern: '[0-9]', weight: -0.5}]";
    for op in TRAINERS {
        let project =
            training(op, "", &format!("steps: 30, lr: 2e-2, kl: 0, grader: {grader}"), "");
        let report = project.run("");
        let gain = report.metric("tuned", "letters") - report.metric("tuned", "first_letters");
        assert!(gain > 1.0, "{op} gained {gain}");
        for step in project.rows("tuned.log") {
            let [reward, letters, digit] =
                ["reward", "letters", "digit"].map(|column| step[column].as_f64().unwrap());
            assert!((reward - (letters - 0.5 * digit)).abs() < 1e-6, "{op}: {step}");
        }
    }
}

#[test]
fn a_sample_with_no_score_is_left_out_and_is_not_a_zero() {
    for op in TRAINERS {
        let grader = "{use: expression, score: \"1 if name == 'a' else none\"}";
        let project = training(op, "", &format!("steps: 2, grader: {grader}"), "");
        let report = project.run("");
        assert_eq!(["reward", "unscored"].map(|name| report.metric("tuned", name)), [1.0, 16.0]);
        let never = project.fail("run p.yaml --set tuned.grader.score='none'", 1);
        assert_says(&never, &["a score to none of the 32 samples"]);
    }
}

#[test]
fn a_program_starts_once_and_rewards_every_step() {
    let grader = "{use: command, run: [sh, reward.sh]}";
    let project = training("train.grpo", "", &format!("steps: 3, grader: {grader}"), "");
    project.write("reward.sh", "echo started >> starts; while read -r row; do echo 0.25; done");
    assert_says(&project.fail("run p.yaml", 2), &["--allow-commands"]);
    project.run("--allow-commands");
    assert_eq!(project.column("tuned.log", "reward"), json!([0.25, 0.25, 0.25]));
    assert_eq!(project.read("starts"), b"started\n");
}

#[test]
fn a_local_or_a_remote_judge_gives_the_reward() {
    let server = Server::replying(vec![Reply::saying("<think>0</think>0.75")]);
    let remote = format!("remote: {{op: model.remote, with: {{model: m, url: '{}'}}}}", server.url);
    for op in TRAINERS {
        let project = training(op, "judge: remote", "steps: 2", &remote);
        assert_eq!(project.run("").metric("tuned", "reward"), 0.75, "{op}");
    }
    let grader = "{use: judge, prompt: '{{ completion }}?', labels: [y, n]}";
    let local = training("train.grpo", "judge: base", &format!("steps: 2, grader: {grader}"), "");
    let reward = local.run("").metric("tuned", "reward");
    assert!(0.0 < reward && reward < 1.0, "{reward}");
}
