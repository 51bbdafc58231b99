//! Push and pull against a real S3 server. `.ci/s3-server` starts one, with these dummy keys.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use wait4::Wait4;

use crate::common::*;
use crate::remote::project;

fn endpoint() -> String {
    std::env::var("TUNEGRAPH_S3_URL").unwrap()
}

/// A folder of the bucket that no other test uses.
struct Prefix(String);

impl Prefix {
    fn new(project: &Project) -> Self {
        Self(format!(
            "tunegraph/t{}",
            &project.path("").file_name().unwrap().to_str().unwrap()[1..]
        ))
    }

    fn command(&self, project: &Project, arguments: &str) -> Command {
        let mut command = project.command(&format!("{arguments} --remote s3://{}", self.0));
        command.env_clear().env("AWS_ENDPOINT_URL", endpoint());
        command.env("AWS_ACCESS_KEY_ID", "dummy").env("AWS_SECRET_ACCESS_KEY", "dummy-secret");
        command
    }

    fn call(&self, project: &Project, arguments: &str, status: i32) -> (String, String) {
        finish(&mut self.command(project, arguments), status)
    }

    fn curl(&self, path: &str, arguments: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--fail",
            "--aws-sigv4",
            "aws:amz:us-east-1:s3",
            "--user",
            "dummy:dummy-secret",
        ]);
        finish(
            curl.args(["--header", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
                .args(arguments)
                .arg(format!("{}/{path}", endpoint())),
            0,
        )
        .0
    }
}

/// Returns the URL of a relay to the server, which sends at most `rate` bytes a second in all.
fn slow_link(rate: f64) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let link = Arc::new(Mutex::new(()));
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let mut server = TcpStream::connect(endpoint().trim_start_matches("http://")).unwrap();
            let (mut replies, mut back) =
                (server.try_clone().unwrap(), client.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut replies, &mut back));
            let link = link.clone();
            std::thread::spawn(move || {
                let mut buffer = [0; 8192];
                while let Ok(count @ 1..) = client.read(&mut buffer) {
                    let turn = link.lock();
                    std::thread::sleep(Duration::from_secs_f64(count as f64 / rate));
                    drop(turn);
                    server.write_all(&buffer[..count]).unwrap();
                }
            });
        }
    });
    url
}

#[test]
#[ignore = "needs TUNEGRAPH_S3_URL"]
fn a_push_of_24_megabytes_at_one_megabit_a_second_finishes() {
    let project = Project::new("rows: {op: data.load, with: {source: r.csv}}");
    project.write("r.csv", format!("text\n{}", format!("{}\n", "x".repeat(1000)).repeat(24_000)));
    project.run("");
    let prefix = Prefix::new(&project);
    let mut push = prefix.command(&project, "cache push p.yaml");
    assert_says(&finish(push.env("AWS_ENDPOINT_URL", slow_link(125e3)), 0).0, &["pushed 1 result"]);
    assert_says(
        &prefix.call(&project.share(&["p.yaml", "r.csv"]), "cache pull p.yaml", 0).0,
        &["pulled 1"],
    );
}

#[test]
#[ignore = "needs TUNEGRAPH_S3_URL"]
fn a_gigabyte_goes_there_and_back_in_bounded_memory_after_a_push_that_was_cut() {
    let project = Project::new("rows: {op: data.load, with: {source: large.jsonl}}");
    let (mut file, filler) =
        (std::fs::File::create(project.path("large.jsonl")).unwrap(), "x".repeat(1 << 20));
    (0..1024).for_each(|n| writeln!(file, "{{\"n\":{n},\"text\":\"{filler}\"}}").unwrap());
    let prefix = Prefix::new(&project);
    project.run("");
    let hashes = project.hashes();

    let mut cut = prefix.command(&project, "cache push p.yaml").spawn().unwrap();
    // What it has read, since the blob is not hashed again before it is sent.
    let read = || {
        std::fs::read_to_string(format!("/proc/{}/io", cut.id()))
            .unwrap()
            .split_whitespace()
            .nth(1)
            .unwrap()
            .parse::<u64>()
            .unwrap()
    };
    wait_until("half-way", || read() > 1 << 29);
    cut.kill().unwrap();
    assert_eq!(cut.wait().unwrap().code(), None);
    let seen = prefix.call(&project, "plan p.yaml --json --cache-dir empty", 0);
    assert_eq!((&*Report::parse(&seen.0).with("stale"), &*seen.1), ("rows", ""));

    for (arguments, before) in [("cache push p.yaml", "empty"), ("cache pull p.yaml", "cache")] {
        drop(std::fs::remove_dir_all(project.path(before)));
        let ended = prefix.command(&project, arguments).spawn().unwrap().wait4().unwrap();
        assert!(
            ended.status.success() && ended.rusage.maxrss < 200_000_000,
            "{arguments}: {} bytes",
            ended.rusage.maxrss
        );
    }
    assert_eq!((project.run("").ran(), project.hashes()), (String::new(), hashes));
    project.succeed("cache verify");
}

#[test]
#[ignore = "needs TUNEGRAPH_S3_URL"]
fn two_pushes_at_once_leave_whole_results_and_a_damaged_object_is_not_used() {
    let [one, other, ours] = [project(), project(), project()];
    let (prefix, report) = (Prefix::new(&one), one.run(""));
    other.run("");
    let pushes = [&one, &other].map(|project| {
        prefix
            .command(project, "cache push p.yaml --overwrite")
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    });
    pushes.into_iter().for_each(|mut push| assert!(push.wait().unwrap().success()));
    assert_says(&prefix.call(&ours, "cache pull p.yaml", 0).0, &["pulled 5 results"]);
    assert_eq!((ours.run("").ran(), ours.hashes()), (String::new(), one.hashes()));

    std::fs::remove_dir_all(ours.path("cache")).unwrap();
    let blob = blob_place(&one.read(report.output("short", "data")));
    prefix.curl(
        &format!("{}/{blob}", prefix.0),
        &["--request", "PUT", "--header", "content-type: text/plain", "--data", "{}"],
    );
    let (out, told) = prefix.call(&ours, "run p.yaml --json", 0);
    assert_eq!((&*Report::parse(&out).ran(), ours.hashes()), ("short", one.hashes()));
    assert_says(&told, &["is damaged on s3://"]);
    assert!(
        ours.files("cache")
            .iter()
            .all(|file| !String::from_utf8_lossy(&ours.read(file)).contains("dummy"))
    );
}

#[test]
#[ignore = "needs TUNEGRAPH_S3_URL"]
fn wrong_keys_or_none_fail_a_push_and_only_warn_a_run() {
    for secret in [Some("mistaken"), None] {
        let project = project();
        let prefix = Prefix::new(&project);
        for (arguments, status) in [("run p.yaml", 0), ("cache push p.yaml", 1)] {
            let mut command = prefix.command(&project, arguments);
            match secret {
                Some(secret) => command.env("AWS_SECRET_ACCESS_KEY", secret),
                None => command.env_remove("AWS_SECRET_ACCESS_KEY").env_remove("AWS_ACCESS_KEY_ID"),
            };
            // So that nothing could leave this machine even if the guard failed.
            let told = finish(command.env("AWS_METADATA_ENDPOINT", endpoint()), status).1;
            assert_says(&told, &["refused access", "AWS_ACCESS_KEY_ID"]);
            assert!(!told.contains("mistaken"));
        }
    }
}
