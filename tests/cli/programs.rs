//! The user's own program, as a grader and as `data.command`.

use serde_json::json;

use crate::common::*;

const MAPPED: &str =
    "mapped: {op: data.command, inputs: {data: rows}, with: {run: [sh, program.sh], timeout: 1}}";
const GRADED: &str = "graded: {op: eval.grade, inputs: {data: rows}, with: {grader: {use: command, run: [sh, program.sh], timeout: 1}}}";

fn with_program(stage: &str, script: &str) -> Project {
    let project =
        Project::new(&format!("rows: {{op: data.load, with: {{source: rows.jsonl}}}}\n{stage}"));
    let completions = ["yes", "no", "$(touch hacked); `touch hacked`\n"];
    project.write_rows("rows.jsonl", completions.map(|text| json!({"completion": text})));
    project.write("program.sh", script);
    project
}

#[test]
fn a_program_runs_only_when_allowed_and_its_stored_result_needs_no_permission() {
    let project = with_program(MAPPED, "touch started; cat");
    assert_says(
        &project.fail("run p.yaml", 2),
        &["`mapped` runs sh program.sh", "--allow-commands"],
    );
    assert_says(&project.succeed("plan p.yaml"), &["sh program.sh"]);
    project.succeed("check p.yaml");
    assert!(!project.path("started").exists());

    assert_eq!(project.run("--allow-commands").ran(), "mapped rows");
    assert_eq!(project.rows("mapped"), project.rows("rows"));
    assert!(!project.path("hacked").exists());

    std::fs::remove_file(project.path("started")).unwrap();
    assert_eq!(project.run("").ran(), "");
    assert_says(
        &finish(&mut project.command("run p.yaml --force mapped"), 2).1,
        &["--allow-commands"],
    );
    assert!(!project.path("started").exists());
}

#[test]
fn the_key_covers_the_script_and_its_files_but_not_their_folder() {
    let project = with_program(&MAPPED.replace("timeout: 1", "files: ['lib/*.txt']"), "cat");
    project.write("lib/a.txt", "a");
    let keys = project.run("--allow-commands").keys();
    let elsewhere = project.share(&["p.yaml", "rows.jsonl", "program.sh", "lib/a.txt"]);
    assert_eq!(elsewhere.run("--allow-commands").keys(), keys);
    for (file, text) in [("program.sh", "cat # edited"), ("lib/a.txt", "b"), ("lib/new.txt", "")] {
        project.write(file, text);
        assert_eq!(project.run("--allow-commands").ran(), "mapped", "{file}");
    }
    project.write("lib/unrelated.md", "");
    assert_eq!(project.run("").ran(), "");
}

#[test]
fn a_row_may_become_several_rows_or_none() {
    let script = r#"read -r a; echo '[{"n": 1}, {"n": 2}]'; read -r b; echo '[]'; read -r c; echo '{"n": 3}'"#;
    let project = with_program(MAPPED, script);
    project.run("--allow-commands");
    assert_eq!(project.column("mapped", "n"), json!([1, 2, 3]));
}

#[test]
fn a_grader_answers_with_a_number_a_map_or_null() {
    let script = r#"echo started >> starts; read -r a; echo 0.5; read -r b; echo '{"score": 1, "tests": 4}'; read -r c; echo null"#;
    let project = with_program(GRADED, script);
    let report = project.run("--allow-commands");
    assert_eq!(project.column("graded", "score"), json!([0.5, 1.0, null]));
    assert_eq!(["score", "tests"].map(|name| report.metric("graded", name)), [0.75, 4.0]);
    assert_eq!(project.read("starts"), b"started\n");
}

#[test]
fn a_program_that_breaks_the_protocol_fails_with_its_last_words_and_stores_nothing() {
    const REPLY: &str = r#"echo '{"score": 1}'"#;
    let answer_all = format!("while read -r row; do {REPLY}; done");
    for (script, message) in [
        ("exit 3".to_owned(), "exited with status 3"),
        ("sleep 600".to_owned(), "gave no reply within 1s"),
        ("read -r row; echo hello; sleep 600".to_owned(), "`hello`, which is not JSON"),
        ("while read -r row; do echo NaN; done".to_owned(), "JSON has no NaN"),
        (r#"while read -r row; do echo '"good"'; done"#.to_owned(), "it answered \"good\""),
        (format!("read -r row; {REPLY}"), "after answering 1 row"),
        (format!("{answer_all}; {REPLY}"), "more lines than"),
        (format!("{answer_all}; exit 4"), "exited with status 4 after its last reply"),
    ] {
        for (stage, name) in [(MAPPED, "mapped"), (GRADED, "graded")] {
            let project = with_program(stage, &format!("echo 'last words' >&2; {script}"));
            let error = project.fail("run p.yaml --allow-commands", 1);
            assert_says(&error, &["sh program.sh", message, "last words"]);
            assert_eq!(project.plan("").with("stale"), name);
        }
    }
}

#[test]
fn a_table_larger_than_a_pipe_does_not_block() {
    let project =
        with_program(&MAPPED.replace(", timeout: 1", ""), "yes noise | head -c 1000000 >&2; cat");
    project.write_rows("rows.jsonl", (0..5000).map(|n| json!({"n": n, "text": "x".repeat(200)})));
    assert_eq!(project.run("--allow-commands").metric("mapped", "rows"), 5000.0);
}

#[test]
fn a_command_line_in_one_string_is_explained() {
    let project = with_program(&MAPPED.replace("[sh, program.sh]", "['sh program.sh']"), "");
    assert_says(&project.fail("check p.yaml", 2), &["no shell splits"]);
}
