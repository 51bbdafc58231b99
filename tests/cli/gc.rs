//! `cache gc` and `cache verify`.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use crate::common::*;

/// Has run with 100, 200 and then 300 problems, which is what its file says.
fn project() -> Project {
    let project = Project::new("rows: {op: countdown.generate, with: {count: 300}}");
    for count in [100, 200, 300] {
        project.run(&format!("--set rows.count={count}"));
    }
    project
}

fn kept(project: &Project) -> Vec<u32> {
    let is_cached =
        |count: &u32| project.plan(&format!("--set rows.count={count}")).with("cached") == "rows";
    [100, 200, 300].into_iter().filter(is_cached).collect()
}

#[test]
fn old_results_go_and_current_ones_stay() {
    let project = project();
    project.write("cache/notes.txt", "mine");
    project.run("--set rows.count=200");
    let before = project.files("cache");
    assert_says(&project.succeed("cache gc --dry-run"), &["p.yaml", "would remove 1 result"]);
    assert_eq!(project.files("cache"), before);
    assert_says(
        &project.succeed("cache gc"),
        &["removed 1 result", "kept 2 results still current"],
    );
    assert_eq!(kept(&project), [200, 300]);
    assert_eq!(project.files("cache/v1/blobs").len(), 2);

    project.succeed("cache gc --pipeline p.yaml --current");
    assert!(
        project.files("cache/v1/blobs").is_empty()
            && !project.path("cache/latest/p/rows").is_symlink()
    );
    assert_eq!(project.read("cache/notes.txt"), b"mine");
    assert_says(&project.succeed("runs 1"), &["rows"]);
    assert_eq!(project.run("").ran(), "rows");
}

#[test]
fn size_and_age_take_the_least_recently_used_first() {
    let project = project();
    project.run("--set rows.count=100");
    project.run("");
    let size: u64 =
        project.files("cache/v1/blobs").iter().map(|blob| blob.metadata().unwrap().len()).sum();
    project.succeed(&format!("cache gc --max-size {}", size - 1));
    assert_eq!(kept(&project), [100, 300]);

    assert_says(&project.succeed("cache gc --older-than 30d"), &["removed 0 results"]);
    for number in [1, 4] {
        let path = format!("cache/v1/runs/{number}.jsonl");
        let text = String::from_utf8(project.read(&path)).unwrap();
        let (before, after) = text.split_once(r#""started":""#).unwrap();
        project.write(&path, format!(r#"{before}"started":"2001{}"#, &after[4..]));
    }
    for record in project.files("cache/v1/records") {
        let long_ago = SystemTime::now() - Duration::from_secs(40 * 86_400);
        std::fs::File::open(record).unwrap().set_modified(long_ago).unwrap();
    }
    project.succeed("cache gc --older-than 30d --current");
    assert_eq!(kept(&project), [300]);
}

#[test]
fn a_project_that_shares_the_cache_loses_nothing() {
    let (ours, theirs) = (project(), Project::new("rows: {op: countdown.generate}"));
    let shared = format!("--cache-dir {}", ours.path("cache").display());
    for count in [100, 50, 60] {
        theirs.run(&format!("--set rows.count={count} {shared}"));
    }
    assert_says(
        &ours.succeed("cache gc --current"),
        &["removed 2 results", "kept 3 results that other"],
    );
    assert_eq!(kept(&ours), [100]);
    assert_eq!(theirs.run(&format!("--set rows.count=50 {shared}")).ran(), "");
    assert_says(&ours.succeed("cache gc --other-projects"), &["removed 2 results", "kept 1"]);
}

#[test]
fn a_pinned_result_is_current_before_any_run_has_used_the_pin() {
    let project = project();
    let key = project.plan("--set rows.count=100").0["rows"]["key"].clone();
    project.pipeline(&format!("rows: {{op: countdown.generate, pin: {key}}}"));
    project.succeed("cache gc");
    assert_eq!(project.rows("rows").len(), 100);
}

#[test]
fn a_pin_in_a_file_that_never_ran_and_a_lock_with_other_parameters_keep_their_results() {
    let project = project();
    let key = project.plan("--set rows.count=100").0["rows"]["key"].clone();
    let pin = &key.as_str().unwrap()[..8];
    project.write(
        "later/new.yaml",
        format!("stages: {{rows: {{op: countdown.generate, pin: '{pin}'}}}}"),
    );
    project.succeed("lock p.yaml --set rows.count=200");
    assert_says(
        &project.succeed("cache gc"),
        &["removed 0", "kept 2 results that a lock file or a `pin` names"],
    );
    assert_eq!(kept(&project), [100, 200, 300]);
}

#[test]
fn a_pipeline_that_cannot_be_planned_loses_nothing() {
    let project = project();
    let whole = project.read("p.yaml");
    for broken in
        ["rows: {op: countdown.generat}", "rows: {op: data.load, with: {source: gone.csv}}"]
    {
        project.pipeline(broken);
        assert_says(
            &project.succeed("cache gc"),
            &["removed 0", "kept 2 results that p.yaml may still need"],
        );
    }
    project.write("p.yaml", whole);
    assert_eq!(kept(&project), [100, 200, 300]);
}

#[test]
fn the_files_of_a_record_that_cannot_be_read_are_kept() {
    let project = project();
    for record in project.files("cache/v1/records") {
        std::fs::write(&record, [project.read(&record), b"}".to_vec()].concat()).unwrap();
    }
    assert_says(&project.succeed("cache gc"), &["kept 3 results whose record cannot be read"]);
    assert_eq!(project.files("cache/v1/blobs").len(), 3);
}

#[test]
fn gc_waits_for_a_run() {
    let project = project();
    let running = std::fs::File::open(project.path("cache/v1/in-use")).unwrap();
    running.lock_shared().unwrap();
    let mut gc =
        project.command("cache gc").stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    assert_says(
        &BufReader::new(gc.stderr.take().unwrap()).lines().next().unwrap().unwrap(),
        &["waiting"],
    );
    assert_eq!(kept(&project), [100, 200, 300]);
    drop(running);
    assert!(gc.wait().unwrap().success());
    assert_eq!(kept(&project), [300]);
}

#[test]
fn verify_finds_a_flipped_byte_and_a_missing_blob_and_a_run_heals_them() {
    let project = project();
    assert_says(&project.succeed("cache verify"), &["3 results in 3 files, none damaged"]);
    let blob = |count| {
        project
            .path(project.run(&format!("--set rows.count={count}")).output("rows", "data"))
            .canonicalize()
            .unwrap()
    };
    let (flipped, missing) = (blob(100), blob(200));
    let mut bytes = std::fs::read(&flipped).unwrap();
    bytes[20] ^= 1;
    [&flipped, &missing].iter().for_each(|blob| std::fs::remove_file(blob).unwrap());
    std::fs::write(flipped, bytes).unwrap();
    let (out, error) = finish(&mut project.command("cache verify"), 1);
    assert_says(
        &(out + &error),
        &["`rows` in p.yaml", "other bytes", "is missing", "2 of 3 results"],
    );
    for count in [100, 200] {
        assert_eq!(project.run(&format!("--set rows.count={count}")).ran(), "rows");
    }
    project.succeed("cache verify");
}
