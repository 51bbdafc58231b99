//! Compares tunegraph's results with those of transformers, PEFT, TRL and PyTorch.
//! Each file here has a Python script of the same name, which computes the expected values.

mod models;
mod reinforcement;

use std::path::Path;
use std::process::Command;

use serde_json::Value;

/// Runs a script with the `python3` on the path, and returns the JSON that it prints last.
fn python(script: &str, request: &Value) -> Value {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference").join(script);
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
