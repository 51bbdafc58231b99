//! A project folder in which to run the binary as a user would.

#![allow(dead_code, reason = "the tests and the benchmark each use a part")]

pub mod hub;
pub mod limits;
pub mod running;
pub mod server;
pub mod tiny;

use std::collections::BTreeMap;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub struct Project(TempDir);

/// The stages that `--json` printed, by name.
pub struct Report(pub BTreeMap<String, Value>);

impl Project {
    /// With `stages` in `p.yaml`.
    pub fn new(stages: &str) -> Self {
        let project = Self(TempDir::new().unwrap());
        project.pipeline(stages);
        project
    }

    /// With a tiny model in `model/`, which the stage `base` loads.
    pub fn with_model(stages: &str) -> Self {
        let project =
            Self::new(&format!("base: {{op: model.load, with: {{source: ./model}}}}\n{stages}"));
        tiny::write(&project.path("model"), &tiny::config("qwen2"));
        project
    }

    pub fn pipeline(&self, stages: &str) {
        let indented: String = stages.lines().map(|line| format!("  {}\n", line.trim())).collect();
        self.write("p.yaml", format!("stages:\n{indented}"));
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn write_rows(&self, name: &str, rows: impl IntoIterator<Item = Value>) {
        self.write(name, rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
    }

    pub fn read(&self, name: impl AsRef<Path>) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// Every file under `folder`, hidden ones too.
    pub fn files(&self, folder: &str) -> Vec<PathBuf> {
        let found = glob::glob(self.path(folder).join("**/*").to_str().unwrap()).unwrap();
        found.map(Result::unwrap).filter(|path| path.is_file()).collect()
    }

    /// The hash of every output of the newest run, by stage.
    pub fn hashes(&self) -> BTreeMap<String, Value> {
        let runs: Value = self.succeed("runs --json").parse().unwrap();
        let runs = runs["runs"].as_array().unwrap().iter();
        let newest = runs.max_by_key(|run| run["number"].as_u64()).unwrap();
        let stages = newest["stages"].as_array().unwrap().iter();
        stages.map(|stage| (stage["name"].to_string(), stage["outputs"].clone())).collect()
    }

    /// A new project with only these files of this one.
    pub fn share(&self, files: &[&str]) -> Self {
        let other = Self(TempDir::new().unwrap());
        files.iter().for_each(|file| other.write(file, self.read(file)));
        other
    }

    /// `arguments` are split at spaces. `TUNEGRAPH_BINARY` names another binary than the one just built.
    pub fn command(&self, arguments: &str) -> Command {
        let binary = std::env::var_os("TUNEGRAPH_BINARY");
        let mut command = Command::new(binary.unwrap_or(env!("CARGO_BIN_EXE_tunegraph").into()));
        command
            .args(arguments.split_whitespace())
            .current_dir(self.path(""))
            .env("TUNEGRAPH_CACHE", "cache")
            .env_remove("TUNEGRAPH_REMOTE");
        command
    }

    /// Standard output.
    #[track_caller]
    pub fn succeed(&self, arguments: &str) -> String {
        finish(&mut self.command(arguments), 0).0
    }

    /// Standard error.
    #[track_caller]
    pub fn fail(&self, arguments: &str, status: i32) -> String {
        finish(&mut self.command(arguments), status).1
    }

    #[track_caller]
    pub fn run(&self, arguments: &str) -> Report {
        Report::parse(&self.succeed(&format!("run p.yaml --json {arguments}")))
    }

    #[track_caller]
    pub fn plan(&self, arguments: &str) -> Report {
        Report::parse(&self.succeed(&format!("plan p.yaml --json {arguments}")))
    }

    #[track_caller]
    pub fn rows(&self, arguments: &str) -> Vec<Value> {
        let lines = self.succeed(&format!("show p.yaml --format jsonl {arguments}"));
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn column(&self, arguments: &str, column: &str) -> Value {
        self.rows(arguments).iter().map(|row| row[column].clone()).collect()
    }
}

/// A command that runs a script of `tests/reference/`.
pub fn python(script: &str) -> Command {
    let mut command = Command::new("python3");
    command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(script));
    command
}

/// Standard output and standard error.
#[track_caller]
pub fn finish(command: &mut Command, status: i32) -> (String, String) {
    let output = command.output().unwrap();
    let [out, error] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{error}");
    (out, error)
}

#[track_caller]
pub fn assert_says(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no {part:?} in:\n{text}"));
}

/// Where a cache or a remote keeps a blob with these bytes.
pub fn blob_place(bytes: &[u8]) -> String {
    let hash = blake3::hash(bytes).to_string();
    format!("v1/blobs/{}/{}", &hash[..2], &hash[2..])
}

#[track_caller]
pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !is_so() {
        assert!(start.elapsed().as_secs() < 120, "never {what}");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(vec![], flate2::Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

impl Report {
    pub fn parse(json: &str) -> Self {
        let report: Value = serde_json::from_str(json).unwrap();
        let stages = report["stages"].as_array().unwrap().iter();
        Self(
            stages
                .map(|stage| (stage["name"].as_str().unwrap().to_owned(), stage.clone()))
                .collect(),
        )
    }

    /// The stages with this status, in alphabetical order and with spaces between.
    pub fn with(&self, status: &str) -> String {
        Vec::from_iter(self.0.keys().filter(|name| self.0[*name]["status"] == status).cloned())
            .join(" ")
    }

    pub fn ran(&self) -> String {
        self.with("ran")
    }

    pub fn keys(&self) -> Vec<Value> {
        self.0.values().map(|stage| stage["key"].clone()).collect()
    }

    pub fn reason(&self, stage: &str) -> &str {
        self.0[stage]["reason"].as_str().unwrap()
    }

    /// The stage's notes, one to a line.
    pub fn notes(&self, stage: &str) -> String {
        let notes = self.0[stage]["notes"].as_array().into_iter().flatten();
        notes.map(|note| format!("{}\n", note.as_str().unwrap())).collect()
    }

    pub fn output(&self, stage: &str, output: &str) -> &Path {
        Path::new(self.0[stage]["outputs"][output].as_str().unwrap())
    }

    #[track_caller]
    pub fn metric(&self, stage: &str, name: &str) -> f64 {
        self.0[stage]["metrics"][name].as_f64().unwrap()
    }
}

/// Sets a precision at which decoding and a full pass agree closely. With a GPU's bf16 activations they
/// round differently.
pub fn exact_precision() -> &'static str {
    let is_cpu = std::env::var("TUNEGRAPH_DEVICE").ok().is_none_or(|device| device == "cpu");
    if is_cpu { "" } else { "--set base.precision=f32" }
}
