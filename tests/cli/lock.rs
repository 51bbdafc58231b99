//! Lock files, and a colleague who has only the pipeline, its lock and perhaps a remote.

use std::sync::atomic::Ordering;

use serde_json::json;

use crate::common::*;
use crate::remote::{STAGES, project};

const TWO_FILES: &[&str] = &["p.yaml", "p.lock"];

fn lock_text(project: &Project) -> String {
    String::from_utf8(project.read("p.lock")).unwrap()
}

/// Returns the flags that a colleague gives.
fn publish(project: &Project, set: &str) -> String {
    let remote = format!("--remote {}", project.path("far").display());
    project.run(set);
    project.succeed(&format!("lock p.yaml {set}"));
    project.succeed(&format!("cache push p.yaml --sources {remote} {set}"));
    format!("--locked {remote}")
}

#[test]
fn a_lock_is_the_same_wherever_and_whenever_it_is_written() {
    let [one, other] = [project(), project()];
    one.run("");
    other.run("--threads 1");
    one.succeed("lock p.yaml");
    other.succeed(&format!("lock {}", other.path("p.yaml").display()));
    assert_eq!(lock_text(&one), lock_text(&other));
    assert_says(&lock_text(&one), &["file: data/r.jsonl", "file: model/config.json", "loss: "]);
}

#[test]
fn hub_sources_and_urls_are_pinned_and_fetched_only_to_compute() {
    let theirs = project();
    let (address, requests) = crate::downloads::serve(&theirs);
    theirs.write("model/rows.jsonl", theirs.read("data/r.jsonl"));
    let stages = STAGES
        .replace("data/r.jsonl", &format!("'{}/rows.jsonl'", address.replace("//", "//token@")));
    theirs.pipeline(&format!("base: {{op: model.load, with: {{source: owner/tiny}}}}\n{stages}"));
    let call = |project: &Project, arguments: &str, status| {
        finish(
            project
                .command(arguments)
                .env_clear()
                .env("HF_ENDPOINT", &address)
                .env("HOME", project.path("home")),
            status,
        )
    };
    let remote = format!("--remote {}", theirs.path("far").display());
    for command in ["run p.yaml", "lock p.yaml", &format!("cache push p.yaml {remote}")] {
        call(&theirs, command, 0);
    }
    assert_says(&lock_text(&theirs), &["hub: owner/tiny", "commit: c0ffee", "url: http://127"]);

    let (ours, before) = (theirs.share(TWO_FILES), requests.load(Ordering::SeqCst));
    let run = |arguments: &str| {
        Report::parse(
            &call(&ours, &format!("run p.yaml --json --locked {remote} {arguments}"), 0).0,
        )
    };
    assert_eq!(run("").ran(), "");
    assert_eq!(call(&ours, "show p.yaml said", 0), call(&theirs, "show p.yaml said", 0));
    assert_eq!(requests.load(Ordering::SeqCst), before);
    let edited = run("--set said.max_new_tokens=5");
    assert_eq!(
        (&*edited.ran(), &edited.0["said"]["locked"]["bytes"]),
        ("said short", &json!("edited"))
    );
    assert_eq!(
        requests.load(Ordering::SeqCst),
        before + 4,
        "the model's files, and no question to the hub"
    );

    assert_says(
        &call(&theirs.share(TWO_FILES), "run p.yaml --locked", 0).1,
        &["p.lock: 5 reproduced"],
    );
    theirs.write("model/rows.jsonl", "{}");
    assert_says(
        &call(&theirs.share(TWO_FILES), "run p.yaml --locked", 1).1,
        &["rows.jsonl is no longer what it was"],
    );
}

#[test]
fn parents_and_local_inputs_travel_through_the_remote() {
    let theirs = project();
    theirs.write(
        "parts/base.yaml",
        String::from_utf8(theirs.read("p.yaml")).unwrap().replace("source: ", "source: ../"),
    );
    theirs.write("p.yaml", "extends: parts/base.yaml");
    let flags = publish(&theirs, "");

    let ours = theirs.share(TWO_FILES);
    assert_says(
        &ours.fail("run p.yaml --locked", 2),
        &["base.yaml is not here, and no remote is known"],
    );
    assert_eq!(ours.run(&flags).ran(), "");
    assert_eq!(ours.rows("said"), theirs.rows("said"));
    assert_eq!(
        ours.run(&format!("{flags} --force rows --force sft")).0["sft"]["locked"]["bytes"],
        "same"
    );
    assert!(!ours.path("data").exists());
    ours.succeed("lock p.yaml --locked");
    assert_eq!(lock_text(&ours), lock_text(&theirs));
    ours.succeed("cache gc");
    std::fs::rename(theirs.path("far"), theirs.path("away")).unwrap();
    assert_says(&ours.succeed("plan p.yaml"), &["taken to be as locked: `data/r.jsonl`"]);
    std::fs::rename(theirs.path("away"), theirs.path("far")).unwrap();

    ours.succeed(&format!("cache pull p.yaml --sources {flags}"));
    for file in ["parts/base.yaml", "data/r.jsonl", "model/model.safetensors"] {
        assert_eq!(ours.read(file), theirs.read(file));
    }
    ours.write("parts/base.yaml", [&b"seed: 1\n"[..], &theirs.read("parts/base.yaml")].concat());
    assert_says(&ours.fail("run p.yaml --locked", 1), &["parts/base.yaml is not what p.lock pins"]);
}

#[test]
fn the_set_is_locked_too_without_the_paths_that_it_names() {
    let (theirs, elsewhere) = (project(), project());
    elsewhere.write_rows("more.jsonl", [json!({"prompt": "a", "completion": "b"})]);
    let flags = publish(
        &theirs,
        &format!("--set sft.lr=0.5 --set rows.source={}", elsewhere.path("m*.jsonl").display()),
    );
    let text = lock_text(&theirs);
    assert_says(&text, &["sft.lr=0.5", "outside: more.jsonl"]);
    assert!(!text.contains(elsewhere.path("").file_name().unwrap().to_str().unwrap()), "{text}");

    let ours = theirs.share(&["p.yaml", "p.lock", "data/r.jsonl"]);
    assert_eq!(ours.run(&flags).ran(), "");
    assert_eq!(ours.column("rows --locked", "prompt"), json!(["a"]));
    assert_eq!(ours.run(&format!("{flags} --set sft.lr=0.1 sft")).ran(), "sft");
}

#[test]
fn a_source_that_has_drifted_is_refused_by_name_before_anything_runs() {
    let project = project();
    project.pipeline(&format!(
        "base: {{op: model.load, with: {{source: ./model}}}}\n{}",
        STAGES.replace("r.jsonl", "*.jsonl")
    ));
    assert_says(&project.fail("run p.yaml --locked", 2), &["there is no p.lock", "tunegraph lock"]);
    publish(&project, "");
    let (rows, runs) = (project.read("data/r.jsonl"), project.succeed("runs"));
    for file in ["data/s.jsonl", "data/r.jsonl"] {
        project.write(file, "{}");
        assert_says(
            &project.fail("run p.yaml --locked", 1),
            &[&format!("{file} is not what p.lock pins")],
        );
        assert_says(project.plan("--locked").reason("rows"), &[file]);
        std::fs::remove_file(project.path(file)).unwrap();
    }
    project.write("other.jsonl", "{}");
    assert_says(
        &project.fail("run p.yaml --locked --set rows.source=other.jsonl", 1),
        &["other.jsonl is not what"],
    );
    assert_eq!(project.succeed("runs"), runs);
    project.write("moved.jsonl", rows);
    assert_eq!(project.run("--locked --set rows.source=moved.jsonl").ran(), "");
}

#[test]
fn other_bytes_are_reported_with_how_far_the_metrics_moved_and_a_remote_keeps_both() {
    let (theirs, ours) = (project(), project());
    theirs.run("--device cpu");
    let flags = publish(&theirs, "");
    ours.write("p.lock", theirs.read("p.lock"));
    // Another back end rounds as another machine would.
    let (out, told) = finish(&mut ours.command("run p.yaml --locked --json --device portable"), 0);
    let report = Report::parse(&out);
    assert_eq!(
        [&report.0["rows"]["locked"]["bytes"], &report.0["sft"]["locked"]["bytes"]],
        ["same", "differs"]
    );
    assert_eq!(report.0["sft"]["locked"]["moved"]["loss"][1], report.metric("sft", "loss"));
    assert_says(&told, &["not reproduced", "loss ", "rounds differently"]);

    ours.succeed("lock p.yaml");
    let stranger = ours.share(TWO_FILES);
    assert_says(
        &finish(&mut stranger.command(&format!("plan p.yaml {flags}")), 0).1,
        &["has other bytes than the lock file says"],
    );
    ours.succeed(&format!("cache push p.yaml {flags}"));
    for author in [&theirs, &ours] {
        let colleague = author.share(TWO_FILES);
        let mixed = project();
        mixed.write("p.lock", author.read("p.lock"));
        mixed.run("--device cpu");
        assert_eq!((mixed.run(&flags).ran(), mixed.hashes()), (String::new(), author.hashes()));
        assert_eq!(
            (colleague.run(&flags).ran(), colleague.hashes()),
            (String::new(), author.hashes())
        );
    }
}

#[test]
fn a_pinned_stage_is_found_on_the_remote() {
    let theirs = project();
    let key = theirs.run("").0["sft"]["key"].as_str().unwrap()[..12].to_owned();
    let stages = STAGES.replace("with: {lr: 1e-2}", &format!("with: {{lr: 1}}, pin: '{key}'"));
    theirs.pipeline(&format!("base: {{op: model.load, with: {{source: ./model}}}}\n{stages}"));
    let flags = publish(&theirs, "");
    assert_eq!(theirs.share(TWO_FILES).run(&flags).ran(), "");
}

#[test]
fn a_lock_is_read_as_people_save_it_or_refused_with_the_cause() {
    let project = project();
    let flags = publish(&project, "");
    let text = lock_text(&project);
    project.write("p.lock", format!("\u{feff}{}", text.replace('\n', "\r\n")));
    assert_eq!(project.run("--locked").ran(), "");
    for (broken, cause) in [
        (text.replace("stages:", "<<<<<<< ours\nstages:"), "has a merge conflict"),
        (text.replace("version: 1", "version: 2"), "upgrade tunegraph"),
        (text.replacen("key: ", "key: x", 1), "is not a whole lock file"),
        (String::new(), "is not a whole lock file"),
    ] {
        project.write("p.lock", broken);
        assert_says(&project.fail("run p.yaml --locked", 2), &["p.lock", cause]);
    }
    project.write("p.lock", text.replace("file: data/r.jsonl", "file: .hidden/r.jsonl"));
    let ours = project.share(TWO_FILES);
    ours.succeed(&format!("cache pull p.yaml --sources {flags}"));
    assert!(ours.path("model").exists() && !ours.path(".hidden").exists());
    project.write("p.lock", "[[package]]");
    assert_says(&project.fail("lock p.yaml", 2), &["is not tunegraph's"]);
}

#[test]
fn every_command_refuses_a_drifted_parent_and_a_file_that_goes_missing_later_is_missed() {
    let project = project();
    project.write("base.yaml", project.read("p.yaml"));
    project.write("p.yaml", "extends: base.yaml");
    publish(&project, "");
    project.run("--locked");
    std::fs::remove_file(project.path("data/r.jsonl")).unwrap();
    assert_says(&project.fail("show p.yaml rows", 2), &["there is no file"]);
    project.write("base.yaml", [&b"seed: 1\n"[..], &project.read("base.yaml")].concat());
    for command in ["check p.yaml", "plan p.yaml", "show p.yaml rows", "lock p.yaml"] {
        assert_says(&project.fail(&format!("{command} --locked"), 1), &["base.yaml is not what"]);
    }
}

#[test]
fn a_set_is_never_locked_as_something_that_gives_other_results_or_gives_a_path_away() {
    let project = project();
    project.write(
        "p.yaml",
        "params: {dir: data}
stages:
  rows: {op: data.load, matrix: {name: [r.jsonl]}, with: {source: '${dir}/${name}'}}
  from: {op: data.map, inputs: {data: rows}, with: {columns: {from: '${dir}'}}}
  more: {op: data.load, matrix: {file: [data/r.jsonl]}, with: {source: '${file}'}}",
    );
    publish(&project, "--set dir=./data");
    assert_eq!(project.run("--locked").ran(), "");
    let data = project.path("data").display().to_string();
    for set in [
        format!("dir={data}"),
        format!("file=[{data}/r.jsonl]"),
        "from.columns.z=http://127.0.0.1/w?id=3".to_owned(),
    ] {
        assert_says(
            &project.fail(&format!("lock p.yaml --set {set}"), 1),
            &["a lock file cannot hold"],
        );
    }
}
