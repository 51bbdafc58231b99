//! `--executor slurm` on a real cluster of two nodes with one CPU each. `.ci/slurm` starts one.

use std::collections::BTreeSet;
use std::process::Command;
use std::sync::Mutex;

use serde_json::{Value, json};

use crate::common::running::Running;
use crate::common::server::{Reply, Server};
use crate::common::*;

const SLURM: &str = "--executor slurm --sbatch=--mem=500M";
/// The tests take turns, since each needs to know what the nodes are doing.
static CLUSTER: Mutex<()> = Mutex::new(());

fn cluster() -> impl Sized {
    std::env::var("SLURM_CONF").unwrap();
    CLUSTER.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

fn slurm(line: &str) -> String {
    finish(Command::new("sh").args(["-c", line]), 0).0
}

fn live_jobs() -> Vec<String> {
    slurm("squeue --me --noheader --states=PENDING,RUNNING --format=%i")
        .lines()
        .map(str::to_owned)
        .collect()
}

fn jobs<'a>(report: &'a Report, stage: &str) -> &'a [Value] {
    report.0[stage]["jobs"].as_array().map_or(&[], Vec::as_slice)
}

/// `long` trains for half a minute or more. It is then cut short in several ways.
fn with_a_long_stage() -> Project {
    let project = crate::remote::project();
    let stages = crate::remote::STAGES.lines().take(2).collect::<Vec<_>>().join("\n");
    project.pipeline(&format!(
        "base: {{op: model.load, with: {{source: ./model}}}}\n{stages}
         long: {{op: train.sft, inputs: {{model: sft, data: rows}}, with: {{epochs: 4000, batch_size: 1}}}}"
    ));
    project
}

fn wait_for_progress(project: &Project) {
    let saved = || BTreeSet::from_iter(project.files("cache/v1/partial"));
    let before = saved();
    wait_until("a new checkpoint", || !saved().is_subset(&before));
}

#[test]
#[ignore = "needs SLURM_CONF"]
fn a_sweep_of_eight_arms_runs_on_both_nodes_and_gives_the_bytes_of_a_local_run() {
    let (_turn, local) = (cluster(), crate::remote::project());
    local.pipeline(
        "base: {op: model.load, with: {source: ./model}}
         rows: {op: data.load, with: {source: data/r.jsonl}}
         sft: {op: train.sft, matrix: {lr: [1e-3, 1e-2], s: [0, 1, 2, 3]}, seed: '${s}', inputs: {model: base, data: rows}, with: {lr: '${lr}', epochs: 20}, resources: {cpus: 1, memory: 1G, time: 5m}}
         best: {op: select.best, inputs: {candidates: sft, results: sft}, with: {metric: loss, goal: min}}
         said: {op: model.generate, inputs: {model: best, data: rows}, with: {max_new_tokens: 4, stop: [\"ORDER\\n$(exit 1)`'\"]}}",
    );
    local.run("");
    let project = crate::remote::project();
    project.write("p.yaml", local.read("p.yaml"));
    // The jobs that still wait in the queue must not see this edit.
    let running = Running::until(&project, SLURM, "submitted");
    project.write("p.yaml", "stages: {}");
    let report = Report::parse(&running.finish(0).0);
    assert_eq!(project.hashes(), local.hashes());

    let all = Vec::from_iter(report.0.keys().flat_map(|stage| jobs(&report, stage)));
    assert_eq!((all.len(), jobs(&report, "best").len(), jobs(&report, "rows").len()), (9, 0, 0));
    let shown =
        Vec::from_iter(all.iter().map(|job| slurm(&format!("scontrol show job {}", job["id"]))));
    assert_says(
        &shown.concat(),
        &[" NodeList=one", " NodeList=two", "MinMemoryNode=1G", "TimeLimit=00:05:00"],
    );
    let log = jobs(&report, "said")[0]["log"].as_str().unwrap();
    wait_until("a whole log", || {
        String::from_utf8(project.read(log)).unwrap().contains("ran  said")
    });
}

#[test]
#[ignore = "needs SLURM_CONF"]
fn after_a_cancelled_job_an_interrupt_a_kill_and_a_time_limit_no_finished_stage_is_repeated() {
    let (_turn, project, local) = (cluster(), with_a_long_stage(), with_a_long_stage());
    let flags = format!("{SLURM} --checkpoint-every 1s");
    let start = |words| Running::until(&project, &flags, words);

    let running = start("running  long");
    wait_for_progress(&project);
    slurm(&format!("scancel {}", live_jobs().join(" ")));
    assert_says(&running.finish(1).1, &["was cancelled"]);

    let running = start("runs on");
    wait_for_progress(&project);
    running.signal("INT");
    assert_says(&running.finish(130).1, &["cancelling its jobs"]);
    assert_eq!(live_jobs(), [""; 0]);

    let running = start("runs on");
    running.signal("KILL");
    running.finish(-1);
    let [job] = &live_jobs()[..] else { panic!("one job should go on") };
    // Slurm looks at time limits only twice a minute, so the job is held still until it has.
    slurm(&format!("scancel --batch --signal=STOP {job} && scontrol update job={job} TimeLimit=1"));
    let (out, told) = start("reattached").finish(0);
    assert_says(&told, &[&format!("job {job} ended as TIMEOUT")]);

    let report = Report::parse(&out);
    assert_eq!((&*report.ran(), jobs(&report, "long").len()), ("long", 2));
    assert_eq!(project.files("cache/v1/logs").len(), 5, "one job for `sft`, and four for `long`");
    assert_says(
        &String::from_utf8(project.read(jobs(&report, "long")[1]["log"].as_str().unwrap()))
            .unwrap(),
        &["going on after step"],
    );
    local.run("");
    assert_eq!(project.hashes(), local.hashes());
}

#[test]
#[ignore = "needs SLURM_CONF"]
fn a_failure_in_a_job_or_in_sbatch_is_told_and_force_makes_a_new_job() {
    let (_turn, project) = (cluster(), crate::remote::project());
    assert_says(
        &project.fail(&format!("run p.yaml {SLURM} --partition absent"), 1),
        &["`sbatch` failed", "partition"],
    );
    project.run("");
    assert_eq!(jobs(&project.run(&format!("{SLURM} --force said")), "said").len(), 1);

    let server =
        Server::replying(vec![Reply::new(400, json!({"error": {"message": "no such model"}}))]);
    project.pipeline(&format!(
        "far: {{op: model.remote, with: {{model: any, url: '{}'}}}}
         rows: {{op: data.load, with: {{source: data/r.jsonl}}}}
         said: {{op: model.generate, inputs: {{model: far, data: rows}}, resources: {{time: 2}}}}",
        server.url
    ));
    assert_says(
        &project.fail(&format!("run p.yaml {SLURM}"), 1),
        &["no such model", "its log is cache/v1/logs/"],
    );
}

/// Slurm's commands are scripts here, since two real clusters would need an accounting database.
#[test]
fn a_job_on_another_cluster_is_followed_there_and_submitted_once() {
    let project = crate::remote::project();
    let sbatch = r#"echo >> submitted; cat > job.sh
        for flag; do case $flag in --job-name=*) echo "7|RUNNING|node|None|${flag#*=}" > queue;; esac; done
        (sleep 1; SLURM_JOB_ID=7 SLURM_CPUS_ON_NODE=1 sh job.sh; sed s/RUNNING/COMPLETED/ queue > ended; mv ended queue) > job.log 2>&1 &
        echo '7;other'"#;
    let squeue = r#"case "$*" in *--clusters=other*) echo 'CLUSTER: other'; cat queue;; esac"#;
    project.write("queue", "");
    for (name, script) in [("bin/sbatch", sbatch), ("bin/squeue", squeue)] {
        project.write(name, format!("#!/bin/sh\n{script}\n"));
        let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
        std::fs::set_permissions(project.path(name), executable).unwrap();
    }
    let mut command =
        project.command("run p.yaml sft --json --executor slurm --sbatch=--clusters=other");
    command.env("PATH", format!("{}:/usr/bin:/bin", project.path("bin").display()));
    assert_eq!(jobs(&Report::parse(&finish(&mut command, 0).0), "sft").len(), 1);
    assert_eq!(project.read("submitted"), b"\n");
}

#[test]
fn mistakes_about_a_cluster_are_told_without_one() {
    let project = crate::remote::project();
    let told = finish(project.command("run p.yaml --executor slurm").env("PATH", ""), 1).1;
    assert_says(&told, &["`squeue` cannot be run here"]);
    assert_says(&project.fail("run p.yaml --partition gpu", 2), &["need --executor slurm"]);
    for (resources, status) in [
        ("memory: 1.5 GB, time: '1-02:00:00'", 0),
        ("memory: 512, time: 1h 30m", 0),
        ("memory: plenty", 2),
        ("time: 0", 2),
        ("time: '5 --wrap=id'", 2),
        ("partition: gpu", 2),
    ] {
        project.pipeline(&format!("some: {{op: countdown.generate, resources: {{{resources}}}}}"));
        finish(&mut project.command("check p.yaml"), status);
    }
}
