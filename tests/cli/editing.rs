//! `init`, `schema`, `graph`, `completions`, and how output meets a terminal.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::common::*;

#[test]
fn every_template_passes_check_and_nothing_is_overwritten() {
    let project = Project::new("");
    for template in ["sft", "countdown", "qa"] {
        let written = project.succeed(&format!("init {template} --to new"));
        for file in written.lines().filter(|file| file.ends_with(".yaml")) {
            project.succeed(&format!("check {file}"));
        }
    }
    project.write("new/sft.yaml", "mine");
    assert_says(&project.fail("init --to new", 2), &["sft.yaml is there already"]);
    assert_eq!(project.read("new/sft.yaml"), b"mine");
}

#[test]
fn the_sft_template_runs_on_ones_own_file() {
    let project = Project::with_model("");
    project.write_rows("#my:rows.jsonl", (0..10).map(|n| json!({"prompt": n, "completion": "b"})));
    project.succeed("init --data #my:rows.jsonl");
    assert_says(&project.succeed("run sft.yaml --set model=model"), &["compare", "base", "sft"]);
}

#[test]
fn a_graph_shows_each_stage_once_with_its_state() {
    let project = Project::new(
        "some: {op: data.sample, matrix: {n: [1, 2]}, inputs: {data: rows}, with: {count: '${n}'}}
        rows: {op: countdown.generate, with: {count: 3}}",
    );
    project.run("some@n=1");
    assert_eq!(
        project.succeed("graph p.yaml"),
        " cached  rows     countdown.generate\n  stale  some ×2  data.sample         ← rows  (1 cached, 1 stale)\n"
    );
    assert_says(
        &project.succeed("graph p.yaml --format mermaid"),
        &["flowchart", "n0 --> n1", ":::stale"],
    );
    assert_says(&project.succeed("graph p.yaml --format dot --arms"), &["some@n=2", "n0 -> n2"]);
}

#[test]
fn a_table_fits_the_terminal() {
    let project = Project::new("rows: {op: data.load, with: {source: r.jsonl}}");
    let numbers = (0..20).map(|n| (format!("column_{n}"), json!(n)));
    let prose = (0..5).map(|n| (format!("column_{}", n + 15), json!("some words ".repeat(20))));
    for row in [numbers.collect(), prose.collect()] {
        project.write_rows("r.jsonl", [row]);
        project.run("");
        let printed = finish(project.command("show p.yaml rows").env("COLUMNS", "60"), 0).0;
        assert_says(&printed, &["column_19"]);
        assert!(printed.lines().all(|line| line.chars().count() <= 60), "{printed}");
    }
}

#[test]
fn no_color_and_a_closed_pipe_are_respected() {
    let project = Project::new("rows: {op: countdown.generate, with: {count: 3}}");
    let coloured = |no_color: &str| {
        let mut command = project.command("plan p.yaml");
        finish(command.env("CLICOLOR_FORCE", "1").env("NO_COLOR", no_color), 0).0.contains('\u{1b}')
    };
    assert!(coloured("") && !coloured("1"));
    let commands = "run p.yaml --json,run p.yaml,plan p.yaml,show p.yaml rows,graph p.yaml,runs,diff,schema,ops,completions zsh,cache verify";
    for command in commands.split(',') {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        assert!(
            !finish(project.command(command).stdout(Stdio::from(writer)), 0).1.contains("error")
        );
    }
    assert_says(&project.succeed("completions bash"), &["--dry-run"]);
}

#[test]
fn a_closed_pipe_does_not_hide_a_failed_run() {
    let project = Project::new(
        "rows: {op: countdown.generate, with: {count: 3}}
         bad: {op: data.filter, inputs: {data: rows}, with: {where: absent > 1}}",
    );
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut run = project.command("run p.yaml --json");
    assert_says(&finish(run.stdout(Stdio::from(writer)), 1).1, &["1 failed"]);
}

#[test]
#[ignore = "needs check-jsonschema, which .ci/run installs"]
fn the_schema_accepts_the_shipped_pipelines_and_refuses_mistakes() {
    let project = Project::new("");
    project.write("schema.json", project.succeed("schema"));
    let validator = || {
        let mut command = Command::new("check-jsonschema");
        command.args(["--schemafile", "schema.json"]).current_dir(project.path(""));
        command
    };
    let shipped = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/pipelines/**/*.yaml")).unwrap();
    finish(validator().args(shipped.map(Result::unwrap)), 0);
    for stage in [
        "{op: train.stf}",
        "{op: train.sft, with: {lr: fast}}",
        "{op: train.sft, with: {lora: {rnak: 1}}}",
        "{op: train.sft, inputs: {modle: a}}",
        "{with: {}}",
    ] {
        project.pipeline(&format!("a: {stage}"));
        assert_says(&finish(validator().arg("p.yaml"), 1).0, &["stages.a"]);
    }
}
