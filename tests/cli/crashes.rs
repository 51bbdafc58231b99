//! Processes that are killed, that meet each other, or whose files change under them.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::json;

use crate::common::*;

struct Running(Child, Lines<BufReader<ChildStderr>>);

impl Running {
    fn until(project: &Project, words: &str) -> Self {
        let mut child = project
            .command("run p.yaml --json")
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().contains(words)), "it never said {words:?}");
        Self(child, lines)
    }

    fn signal(&self, name: &str) {
        finish(Command::new("sh").args(["-c", &format!("kill -{name} {}", self.0.id())]), 0);
    }

    fn finish(self, status: i32) -> (String, String) {
        let said = self.1.map(Result::unwrap).collect();
        let output = self.0.wait_with_output().unwrap();
        assert_eq!(output.status.code().unwrap_or(-1), status, "{said}");
        (String::from_utf8(output.stdout).unwrap(), said)
    }
}

/// Its `sft` takes a second or so, and has been stopped in the middle.
fn paused() -> (Project, Running) {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 400}}",
    );
    project.write_rows("rows.jsonl", [json!({"text": "long enough to take a while. ".repeat(6)})]);
    let running = Running::until(&project, "running  sft");
    running.signal("STOP");
    (project, running)
}

#[test]
fn an_interrupt_or_a_kill_caches_nothing_and_locks_nothing() {
    for (signal, status) in [("INT", 130), ("KILL", -1)] {
        let (project, running) = paused();
        running.signal(signal);
        running.signal("CONT");
        running.finish(status);
        assert_eq!(project.run("").ran(), "sft");
        assert_eq!(std::fs::read_dir(project.path("cache/v1/scratch")).unwrap().count(), 0);
    }
}

#[test]
fn a_second_process_waits_and_then_uses_the_result_or_takes_over() {
    for (signal, status, ran) in [("CONT", 0, ""), ("KILL", -1, "sft")] {
        let (project, first) = paused();
        let second = Running::until(&project, "waiting for another run");
        first.signal(signal);
        first.finish(status);
        assert_eq!(Report::parse(&second.finish(0).0).ran(), ran);
    }
}

#[test]
fn a_result_is_not_kept_if_a_file_changed_while_it_was_made() {
    let (project, running) = paused();
    let original = project.read("model/tokenizer.json");
    project.write("model/tokenizer.json", [&original[..], b" "].concat());
    running.signal("CONT");
    assert_says(&running.finish(1).1, &["tokenizer.json changed while the stage ran"]);
    assert_eq!(project.plan("").with("cached"), "rows");
    project.write("model/tokenizer.json", original);
    assert_eq!(project.plan("").with("stale"), "sft");
}

#[test]
fn a_write_that_fails_caches_nothing() {
    let project = Project::new("many: {op: countdown.generate, with: {count: 2000}}");
    let mut full = Command::new("sh");
    full.args([
        "-c",
        "trap '' XFSZ; ulimit -f 8; exec \"$0\" run p.yaml --cache-dir cache",
        env!("CARGO_BIN_EXE_tunegraph"),
    ]);
    assert_says(&finish(full.current_dir(project.path("")), 1).1, &["failed", "rows.jsonl"]);
    assert_eq!(project.run("").metric("many", "rows"), 2000.0);
}
