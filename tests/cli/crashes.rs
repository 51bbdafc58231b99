//! Processes that are killed or meet each other, and files and disks that fail under them.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Command, Stdio};

use serde_json::json;

use crate::common::running::Running;
use crate::common::*;

/// Its `sft` takes a second or so, and has been stopped in the middle.
fn paused() -> (Project, Running) {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: rows.jsonl}}
         sft: {op: train.sft, inputs: {model: base, data: rows}, with: {epochs: 400}}",
    );
    project.write_rows("rows.jsonl", [json!({"text": "long enough to take a while. ".repeat(6)})]);
    let running = Running::until(&project, "", "running  sft");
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
        let second = Running::until(&project, "", "waiting for another run");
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

#[test]
fn gc_during_a_run_waits_and_takes_nothing_that_it_uses() {
    let (project, running) = paused();
    let mut gc =
        project.command("cache gc").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert_says(
        &BufReader::new(gc.stderr.take().unwrap()).lines().next().unwrap().unwrap(),
        &["waiting"],
    );
    running.signal("CONT");
    running.finish(0);
    assert!(gc.wait().unwrap().success());
    assert_eq!(project.run("").ran(), "");
}

#[test]
fn a_read_only_cache_is_read_and_says_so_when_it_must_be_written() {
    let project = Project::new("rows: {op: countdown.generate, with: {count: 3}}");
    project.run("");
    let shell = |script: &str, status| {
        let mut command = Command::new("sh");
        finish(
            command
                .args(["-c", script, env!("CARGO_BIN_EXE_tunegraph")])
                .current_dir(project.path("")),
            status,
        )
        .1
    };
    // Root ignores permissions unless it gives that power up.
    let run = "exec $([ $(id -u) = 0 ] && echo setpriv --bounding-set=-dac_override) \"$0\" run p.yaml --cache-dir cache";
    shell("chmod -R a-w cache", 0);
    assert_says(&shell(run, 0), &["1 cached", "left no record"]);
    assert_says(
        &shell(&format!("{run} --set rows.count=4"), 1),
        &["cannot be written", "--cache-dir"],
    );
    shell("chmod -R u+w cache", 0);
}

#[test]
fn a_damaged_record_is_made_again_and_leads_nowhere_else() {
    let project = Project::new("rows: {op: countdown.generate, with: {count: 3}}");
    project.run("");
    let path = project.files("cache/v1/records").remove(0);
    let whole = std::fs::read_to_string(&path).unwrap();
    let unsealed = whole.replace("\"seal\"", "\"other\"");
    for damaged in [
        whole[..whole.len() / 2].to_owned(),
        whole.replace("\"rows\": 3.0", "\"rows\": 8.0"),
        unsealed.replace("rows.jsonl", "../../../../escaped"),
    ] {
        std::fs::write(&path, damaged).unwrap();
        project.fail("cache verify", 1);
        assert_eq!(project.run("").ran(), "rows");
        project.succeed("cache verify");
    }
    project.pipeline("../out: {op: countdown.generate}");
    assert_says(&project.fail("run p.yaml", 2), &["cannot be called"]);
}

#[test]
fn a_download_that_is_cut_is_tried_again_and_never_kept_in_part() {
    for (cuts, rows) in [(1, Some(3.0)), (usize::MAX, None)] {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let source = format!("http://{}/r.csv", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for (count, mut stream) in listener.incoming().map(Result::unwrap).enumerate() {
                let _ = stream.read(&mut [0; 4096]);
                let body = if count < cuts { "n\n1\n" } else { "n\n1\n2\n3\n" };
                write!(
                    stream,
                    "HTTP/1.1 200 OK\r\nContent-Length: 8\r\nConnection: close\r\n\r\n{body}"
                )
                .unwrap();
            }
        });
        let project =
            Project::new(&format!("rows: {{op: data.load, with: {{source: '{source}'}}}}"));
        match rows {
            Some(rows) => assert_eq!(project.run("").metric("rows", "rows"), rows),
            None => {
                assert_says(&project.fail("run p.yaml", 1), &["cut short"]);
                assert!(project.files("cache/v1/blobs").is_empty());
            }
        }
    }
}
