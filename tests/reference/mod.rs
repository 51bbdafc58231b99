//! Compares tunegraph's results with those of transformers, PEFT, TRL, lm-eval and other Python packages.
//! Each file here has a Python script of the same name, which computes the expected values.

mod chat_templates;
mod families;
mod likelihood;
mod metrics;
mod models;
mod reinforcement;
mod sentence_piece;

use std::path::Path;
use std::process::{Command, ExitCode};

use serde_json::{Value, json};
use tempfile::TempDir;

/// A finished run of a pipeline that reads `rows.json`.
struct ReferenceRun {
    folder: TempDir,
}

impl ReferenceRun {
    fn new(pipeline: &str, rows: &[Value]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("rows.json"), json!(rows).to_string()).unwrap();
        std::fs::write(folder.path().join("p.yaml"), pipeline).unwrap();
        run_tunegraph(folder.path(), "run", &[]);
        run_tunegraph(folder.path(), "lock", &[]);
        Self { folder }
    }

    fn read(&self, file: &str) -> String {
        std::fs::read_to_string(self.folder.path().join(file)).unwrap()
    }

    fn rows(&self, stage: &str) -> Vec<Value> {
        let table = self.read(&format!("cache/latest/p/{stage}/data.jsonl"));
        table.lines().map(|line| line.parse().unwrap()).collect()
    }

    fn metric(&self, stage: &str, name: &str) -> f64 {
        let lock: Value = serde_yaml::from_str(&self.read("p.lock")).unwrap();
        lock["stages"][stage]["metrics"][name].as_f64().unwrap()
    }
}

/// Runs a tunegraph command on the pipeline and the cache in `folder`, and asserts that it
/// succeeds.
fn run_tunegraph(folder: &Path, command: &str, arguments: &[&str]) {
    let pipeline = folder.join("p.yaml").display().to_string();
    let cache = folder.join("cache").display().to_string();
    let mut command_line = vec!["tunegraph", command, &pipeline, "--cache-dir", &cache];
    command_line.extend(arguments);
    assert_eq!(crate::run_command_line(command_line), ExitCode::SUCCESS);
}

/// Runs a script with the `python3` on the path, and returns the JSON that it prints last.
fn python(script: &str, request: &Value) -> Value {
    let script = Path::new("tests/reference").join(script);
    let output = Command::new("python3").arg(script).arg(request.to_string()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    serde_json::from_str(String::from_utf8(output.stdout).unwrap().lines().last().unwrap()).unwrap()
}

/// Asserts that each of `ours` is within `tolerance` of `theirs`, a JSON list of numbers.
/// It also prints the largest difference, which `--nocapture` shows.
#[track_caller]
#[expect(clippy::print_stdout)]
fn assert_within<T: Into<f64>>(
    what: &str,
    ours: impl IntoIterator<Item = T>,
    theirs: &Value,
    tolerance: f64,
) {
    let ours: Vec<f64> = ours.into_iter().map(T::into).collect();
    let theirs: Vec<f64> = serde_json::from_value(theirs.clone()).unwrap();
    assert!(!ours.is_empty() && ours.len() == theirs.len(), "{what}");
    let max_difference = ours
        .iter()
        .zip(theirs)
        .map(|(ours, theirs)| (ours - theirs).abs())
        .max_by(f64::total_cmp)
        .unwrap();
    println!("{what}: within {max_difference:.1e}");
    assert!(max_difference < tolerance, "{what} differ by {max_difference}");
}
