//! Tests against transformers, PEFT, TRL and PyTorch. Their other halves are in `tests/reference/`.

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

/// Prints the largest difference too, for `--nocapture`.
#[track_caller]
#[expect(clippy::print_stdout)]
fn assert_within<T: Into<f64>>(
    what: &str,
    ours: impl IntoIterator<Item = T>,
    theirs: &Value,
    tolerance: f64,
) {
    let ours = Vec::from_iter(ours.into_iter().map(T::into));
    let theirs: Vec<f64> = serde_json::from_value(theirs.clone()).unwrap();
    assert!(!ours.is_empty() && ours.len() == theirs.len(), "{what}");
    let worst = ours
        .iter()
        .zip(theirs)
        .map(|(ours, theirs)| (ours - theirs).abs())
        .max_by(f64::total_cmp)
        .unwrap();
    println!("{what}: within {worst:.1e}");
    assert!(worst < tolerance, "{what} differ by {worst}");
}
