//! Downloads from a hub that refuses, limits and breaks off, into a cache that others use too.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Instant;

use crate::common::hub::{COMMIT, Fault, Hub, TOKEN, blob_name};
use crate::common::running::Running;
use crate::common::server::{Reply, Server};
use crate::common::*;

const SHARDS: [&str; 2] = ["train-00000-of-00002.csv", "train-00001-of-00002.csv"];
const ROWS_PER_SHARD: usize = 4000;

fn shard(number: usize) -> Vec<u8> {
    format!("text\n{}", format!("row{number}\n").repeat(ROWS_PER_SHARD)).into_bytes()
}

fn hub(faults: impl IntoIterator<Item = Fault>) -> Hub {
    let files = [(SHARDS[0], &*shard(0)), (SHARDS[1], &*shard(1)), ("README.md", b"A data set.")];
    Hub::new(&files, faults)
}

fn loading(source: &str) -> Project {
    Project::new(&format!(
        "rows: {{op: data.load, with: {{source: 'hf://datasets/owner/{source}'}}}}"
    ))
}

/// A run whose hub cache is `hf/` in the project `home`.
fn run(project: &Project, hub: &Hub, home: &Project, arguments: &str) -> Command {
    let mut command = project.command(&format!("run p.yaml --json --cache-dir cache {arguments}"));
    command
        .env_clear()
        .env("HF_ENDPOINT", &hub.url)
        .env("HOME", home.path(""))
        .env("HF_HOME", "~/hf");
    command
}

#[track_caller]
fn assert_loads_all(command: &mut Command) -> String {
    let (out, said) = finish(command, 0);
    assert_eq!(Report::parse(&out).metric("rows", "rows"), 2.0 * ROWS_PER_SHARD as f64);
    said
}

fn snapshot(repo: &str, file: &str) -> String {
    format!("hf/hub/datasets--owner--{repo}/snapshots/{COMMIT}/{file}")
}

#[test]
fn a_gated_repository_asks_for_a_token_and_a_cache_with_a_masked_blob_is_mended() {
    let (hub, project) = (hub([]), loading("gated/*.csv"));
    assert_says(&finish(&mut run(&project, &hub, &project, ""), 1).1, &["gated", "HF_TOKEN"]);
    assert!(project.files("hf").is_empty());

    let masked = format!("hf/hub/datasets--owner--gated/blobs/{}", "*".repeat(64));
    project.write(&masked, shard(0));
    project.write(&snapshot("gated", "README.md"), "A data set.");
    for name in SHARDS {
        std::os::unix::fs::symlink(project.path(&masked), project.path(snapshot("gated", name)))
            .unwrap();
    }
    project.write("secret", format!("{TOKEN}\n"));
    assert_loads_all(run(&project, &hub, &project, "").env("HF_TOKEN_PATH", "$HOME/secret"));
    assert_eq!(project.read(snapshot("gated", SHARDS[1])), shard(1));
    assert!(!project.path(masked).exists());
}

#[test]
fn a_rate_limit_is_waited_out_and_a_broken_download_goes_on_from_where_it_broke() {
    let hub = hub([Fault::RateLimit(2), Fault::Break]);
    let (project, start) = (loading("set@refs/convert/parquet/*.csv"), Instant::now());
    assert_says(&assert_loads_all(&mut run(&project, &hub, &project, "")), &["as the server asks"]);
    assert!(start.elapsed().as_secs() >= 2);
    assert_eq!(hub.downloads(), [0, 0, shard(0).len() * 9 / 10, 0]);
    assert_eq!(project.read(snapshot("set", SHARDS[0])), shard(0));
}

#[test]
fn a_file_with_another_hash_than_the_hub_lists_is_not_kept() {
    let (hub, project) = (hub([Fault::EndEarly]), loading("set/*.csv"));
    assert_says(&finish(&mut run(&project, &hub, &project, ""), 1).1, &["another hash"]);
    assert!(project.files("hf/hub/datasets--owner--set/blobs").is_empty());
    assert_loads_all(&mut run(&project, &hub, &project, ""));

    project.write(&snapshot("set", SHARDS[0]), "text\ncut");
    assert_loads_all(&mut run(&project, &hub, &project, "--force rows"));
}

#[test]
fn offline_some_of_the_shards_are_not_taken_for_all() {
    let (hub, first) = (hub([]), loading(&format!("set/{}", SHARDS[0])));
    finish(&mut run(&first, &hub, &first, ""), 0);
    finish(&mut run(&first.share(&["p.yaml"]), &hub, &first, "--offline"), 0);
    let said = finish(&mut run(&loading("set/*.csv"), &hub, &first, "--offline"), 1).1;
    assert_says(&said, &[SHARDS[1], "has not been downloaded"]);
}

/// Starts `command`, and returns once the hub has sent it half of the first shard.
fn stalled(hub: &Hub, command: &mut Command) -> std::process::Child {
    let child = command.stdout(Stdio::null()).spawn().unwrap();
    wait_until("a download", || hub.downloads().len() == 1);
    child
}

fn assert_waits_for(hub: &Hub, home: &Project, mut first: std::process::Child) {
    let project = loading("set/*.csv");
    let second =
        Running::command_until(&mut run(&project, hub, home, ""), "waiting for another program");
    hub.release();
    assert!(first.wait().unwrap().success());
    assert_eq!(
        Report::parse(&second.finish(0).0).metric("rows", "rows"),
        2.0 * ROWS_PER_SHARD as f64
    );
    assert_eq!(hub.downloads(), [0, 0], "each shard is downloaded once");
}

#[test]
fn of_two_projects_that_download_at_once_one_waits() {
    let (hub, home) = (hub([Fault::Stall]), loading("set/*.csv"));
    assert_waits_for(&hub, &home, stalled(&hub, &mut run(&home, &hub, &home, "")));
}

/// Downloads the first shard with huggingface_hub, and fails unless it is whole.
fn python(hub: &Hub, home: &Project) -> Command {
    let script = "import hashlib, sys, huggingface_hub as hub
print('started', flush=True)
path = hub.hf_hub_download('owner/set', sys.argv[1], repo_type='dataset')
assert hashlib.sha256(open(path, 'rb').read()).hexdigest() == sys.argv[2]";
    let mut command = Command::new("python3");
    command.args(["-c", script, SHARDS[0], &blob_name(&shard(0))]);
    command.env("HF_ENDPOINT", &hub.url).env("HF_HOME", home.path("hf"));
    for name in ["HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"] {
        command.env_remove(name);
    }
    command
}

#[test]
#[ignore = "needs huggingface_hub"]
fn it_waits_for_huggingface_hub_and_huggingface_hub_for_it() {
    let (first_hub, home) = (hub([Fault::Stall]), Project::new(""));
    assert_waits_for(&first_hub, &home, stalled(&first_hub, &mut python(&first_hub, &home)));

    let (hub, home) = (hub([Fault::Stall]), loading("set/*.csv"));
    let mut ours = stalled(&hub, &mut run(&home, &hub, &home, ""));
    let mut theirs = python(&hub, &home).stdout(Stdio::piped()).spawn().unwrap();
    BufReader::new(theirs.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap();
    std::thread::sleep(std::time::Duration::from_secs(3));
    assert!(theirs.try_wait().unwrap().is_none());
    hub.release();
    assert!(ours.wait().unwrap().success() && theirs.wait().unwrap().success());
    assert_eq!(hub.downloads(), [0, 0]);
}

#[test]
fn a_web_page_in_place_of_the_data_is_not_pinned() {
    let pages = ["\n<!DOCTYPE html><p>Back soon", "text\nhello\n"];
    let server = Server::replying(pages.map(|page| Reply::new(200, page)).into());
    let project =
        Project::new(&format!("rows: {{op: data.load, with: {{source: '{}/r.csv'}}}}", server.url));
    assert_says(&project.fail("run p.yaml", 1), &["gave a web page"]);
    project.run("");
    assert_eq!(project.rows("rows")[0]["text"], "hello");
}
