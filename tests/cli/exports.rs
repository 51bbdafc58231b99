//! Exports and reports appear whole or not at all, with ordinary permissions.

use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::common::*;

fn names(project: &Project, folder: &str) -> Vec<String> {
    let entries = std::fs::read_dir(project.path(folder)).unwrap();
    let mut names =
        Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()));
    names.sort();
    names
}

/// Runs tunegraph after some commands of the shell.
fn in_shell(project: &Project, setup: &str, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("{setup}; exec \"$0\" {arguments} --cache-dir cache");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_tunegraph")]).current_dir(project.path(""));
    command
}

#[test]
fn a_second_export_leaves_only_its_own_model_files_with_the_umasks_mode() {
    let project = crate::remote::project();
    project.run("sft");
    project.succeed("export p.yaml sft --to out");
    project.write("out/README.md", "mine");
    assert_says(&project.fail("export p.yaml sft --to out --merge", 2), &["--overwrite"]);
    let merge = "export p.yaml sft --to out --merge --overwrite";
    assert_says(
        &finish(&mut in_shell(&project, "umask 027", merge), 0).1,
        &["removed `adapter_config.json`"],
    );

    project.succeed("export p.yaml sft --to fresh --merge");
    project.write("fresh/MODEL_CARD.md", "");
    assert_eq!(names(&project, "out"), names(&project, "fresh"));
    let mode = project.path("out/model.safetensors").metadata().unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o640);
    assert_says(
        &project.fail("export p.yaml sft --to model --merge --overwrite", 2),
        &["holds the base model"],
    );
}

#[test]
fn a_write_error_leaves_the_old_report_and_the_old_export() {
    let project = Project::new("rows: {op: countdown.generate}");
    project.run("");
    project.write("out/r.html", "old");
    project.write("out/r.csv", "old");
    for arguments in [
        "report p.yaml --to out/r.html --overwrite",
        "export p.yaml rows --to out/r.csv --overwrite",
    ] {
        let said = finish(&mut in_shell(&project, "trap '' XFSZ; ulimit -f 2", arguments), 1).1;
        assert_says(&said, &["too large"]);
    }
    assert_eq!(names(&project, "out"), ["r.csv", "r.html"]);
    assert_eq!([project.read("out/r.html"), project.read("out/r.csv")], [b"old"; 2]);
}

#[test]
fn an_export_that_is_terminated_leaves_nothing() {
    let project = Project::new("rows: {op: data.load, with: {source: r.jsonl}}");
    project.write("r.jsonl", "{\"n\": 1, \"text\": \"a row\"}\n".repeat(300_000));
    project.run("");
    // The signal may come too late, and the export must then be whole.
    let was_stopped = (0..10).any(|attempt| {
        let folder = format!("out{attempt}");
        let mut command =
            project.command(&format!("export p.yaml rows --to {folder} --format csv"));
        let mut child = command.stdout(Stdio::null()).spawn().unwrap();
        while project.files(&folder).is_empty() {
            std::thread::yield_now();
        }
        Command::new("sh").args(["-c", &format!("kill {}", child.id())]).status().unwrap();
        child.wait().unwrap();
        let left = names(&project, &folder);
        assert!(left.is_empty() || left == ["rows.csv"], "{left:?}");
        left.is_empty()
    });
    assert!(was_stopped);
}

#[test]
fn cells_that_csv_must_guard_are_counted() {
    let project = Project::new("rows: {op: data.load, with: {source: r.jsonl}}");
    project.write_rows("r.jsonl", ["- bullet", "=1+1", "plain"].map(|text| json!({"text": text})));
    project.run("");
    assert_says(
        &finish(&mut project.command("export p.yaml rows --to r.csv"), 0).1,
        &["note:", "2 cells"],
    );
}
