//! Input that is a hundred times or more past each stated limit. The tests check the refusals, and a benchmark times them.

use std::process::Command;

use super::{Project, gzip, tiny};

pub struct Excess {
    pub name: &'static str,
    pub project: Project,
    /// Part of what the refusal says.
    pub says: &'static str,
}

/// A command with 1 GB of address space.
pub fn capped(project: &Project, arguments: &str) -> Command {
    let mut command = Command::new("sh");
    let script = format!("ulimit -v 1000000; exec \"$0\" {arguments} --cache-dir cache");
    command.args(["-c", &script, env!("CARGO_BIN_EXE_tunegraph")]).current_dir(project.path(""));
    command
}

impl Excess {
    /// A run with 1 GB of address space. Its standard error.
    pub fn refusal(&self) -> String {
        let output = capped(&self.project, "run p.yaml --threads 2").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr).into_owned();
        assert!(matches!(output.status.code(), Some(1 | 2)), "{}: {said}", self.name);
        said
    }
}

fn pipeline(text: String) -> Project {
    let project = Project::new("");
    project.write("p.yaml", text);
    project
}

/// A gigabyte of `filler` after `start`, packed into a few megabytes.
fn endless(name: &str, start: &str, filler: &str) -> Project {
    let megabyte = gzip(filler.repeat(1_000_000 / filler.len()).as_bytes());
    data(name, [gzip(start.as_bytes()), megabyte.repeat(1000)].concat())
}

fn data(name: &str, bytes: impl AsRef<[u8]>) -> Project {
    let project = Project::new(&format!("rows: {{op: data.load, with: {{source: {name}}}}}"));
    project.write(name, bytes);
    project
}

fn template(text: &str) -> Project {
    Project::new(&format!(
        "a: {{op: countdown.generate, with: {{count: 1}}}}\nb: {{op: data.map, inputs: {{data: a}}, with: {{columns: {{c: \"{text}\"}}}}}}"
    ))
}

fn long_row() -> Project {
    let project = Project::with_model(
        "rows: {op: data.load, with: {source: r.csv}}
        sft: {op: train.sft, inputs: {model: base, data: rows}, with: {max_length: 100000}}",
    );
    let mut config = tiny::config("qwen2");
    config["max_position_embeddings"] = 100_000.into();
    config["intermediate_size"] = 2000.into();
    tiny::write(&project.path("model"), &config);
    project.write("r.csv", format!("text\n{}\n", "x".repeat(90_000)));
    project
}

/// The file is sparse, so its 1.6 GB take no room.
fn huge_pipeline(start: &str) -> Project {
    let project = pipeline(start.to_owned());
    let file = std::fs::File::options().write(true).open(project.path("p.yaml")).unwrap();
    file.set_len(1600 << 20).unwrap();
    project
}

fn long_chain() -> Project {
    let project = pipeline("extends: 0.yaml".into());
    (0..3200).for_each(|n| project.write(&format!("{n}.yaml"), format!("extends: {}.yaml", n + 1)));
    project
}

pub fn all() -> Vec<Excess> {
    let stage = "stages: {a: {op: countdown.generate}}\n";
    let doubling = |line: fn(usize) -> String| String::from_iter((1..60).map(line));
    let aliases = doubling(|n| format!("x-{n}: &a{n} [*a{0}, *a{0}]\n", n - 1));
    let params = doubling(|n| format!("  p{n}: ${{p{0}}}${{p{0}}}\n", n - 1));
    let axis = format!("{:?}", Vec::from_iter(0..100));
    let arms = |axes: &str, with: &str| {
        pipeline(format!(
            "stages: {{a: {{op: data.load, matrix: {{{axes}}}, with: {{source: '{with}'}}}}}}"
        ))
    };
    let loops = |body: &str| {
        format!(
            "{{% for a in range(99999) %}}{{% for b in range(99999) %}}{body}{{% endfor %}}{{% endfor %}}"
        )
    };
    let doubled_text = "{% set n = namespace(s='x') %}{% for i in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}";
    let cases = [
        ("a pipeline's size", huge_pipeline(stage), "over 16 MB"),
        (
            "nesting in YAML",
            pipeline(format!("{stage}x-a: {}{}", "[".repeat(100_000), "]".repeat(100_000))),
            "128 deep",
        ),
        (
            "nesting in YAML blocks",
            pipeline(format!("{stage}x-a:\n{}x", "- ".repeat(100_000))),
            "128 deep",
        ),
        ("aliases", pipeline(format!("{stage}x-0: &a0 [x]\n{aliases}")), "aliases expand"),
        ("parameters", pipeline(format!("{stage}params:\n  p0: x\n{params}")), "64 MB"),
        (
            "arms",
            arms(&format!("w: {axis}, x: {axis}, y: {axis}, z: {axis}"), "${w}${x}${y}${z}"),
            "100000 stages",
        ),
        (
            "the text of arms",
            arms(&format!("x: {axis}, y: {axis}"), &"${x}${y}".repeat(9999)),
            "64 MB",
        ),
        ("a chain of files", long_chain(), "32 files"),
        (
            "nesting in JSON",
            data("r.json", format!("{{\"a\": {}", "[".repeat(999_999))),
            "128 deep",
        ),
        ("a text in JSON", endless("r.jsonl.gz", "{\"a\": \"", "x"), "over 8 MB"),
        ("a list in JSON", endless("r.jsonl.gz", "{\"a\": [", "1,"), "over 8 MB"),
        ("a cell in CSV", endless("r.csv.gz", "a,b\n", "x"), "over 8 MB"),
        (
            "a late row in CSV",
            endless("r.csv.gz", &format!("a,b\n{}", "1,2\n".repeat(99)), "x,"),
            "over 8 MB",
        ),
        ("a template's steps", template(&loops("")), "1000000 steps"),
        ("a template's text", template(&loops(&"x".repeat(999))), "8 MB"),
        ("a template's list", template("{{ [target] * 99999999 }}"), "8 MB"),
        ("a text that doubles", template(doubled_text), "1000000 steps"),
        (
            "a text that is joined",
            template("{{ (['x' * 99999] * 99999) | join | length }}"),
            "8 MB",
        ),
        (
            "a text made of JSON",
            template("{{ (['x' * 99999] * 99999) | tojson | length }}"),
            "8 MB",
        ),
        ("memory", long_row(), "lower `max_length`"),
    ];
    cases.into_iter().map(|(name, project, says)| Excess { name, project, says }).collect()
}
