//! What must stay true in every later release.

use std::path::Path;

use serde_json::json;

use crate::common::*;

/// Each folder of `src/` may import only from those after it.
const LAYERS: [&str; 17] = [
    "cli",
    "serve",
    "report",
    "ops",
    "tasks",
    "strategies",
    "grading",
    "inference",
    "program",
    "engine",
    "pipeline",
    "store",
    "train",
    "search",
    "services",
    "model",
    "table",
];

fn files_in(folder: &Path) -> impl Iterator<Item = std::path::PathBuf> {
    glob::glob(folder.join("**/*").to_str().unwrap())
        .unwrap()
        .map(Result::unwrap)
        .filter(|path| path.is_file())
}

#[test]
fn a_cache_a_lock_file_and_a_run_record_of_format_1_still_open() {
    let (project, stored) =
        (Project::new(""), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/v1"));
    for file in files_in(&stored) {
        project.write(
            file.strip_prefix(&stored).unwrap().to_str().unwrap(),
            std::fs::read(&file).unwrap(),
        );
    }
    assert_says(&project.succeed("runs 1"), &["2 ran", "graded  ran     c307e417b7ad"]);
    let report = project.run("--locked");
    assert_eq!(
        (&*report.with("cached"), &report.0["graded"]["locked"]),
        ("graded rows", &json!({"bytes": "same", "moved": {}}))
    );
    assert_eq!(project.column("graded", "score"), json!([1.0, 0.0]));
    assert_says(&project.succeed("cache verify"), &["2 results in 2 files, none damaged"]);
    assert_says(&project.succeed("--version"), &["format 1"]);
}

#[test]
fn imports_point_down_the_layers() {
    for (depth, layer) in LAYERS.iter().enumerate() {
        let files = Vec::from_iter(files_in(
            &Path::new(env!("CARGO_MANIFEST_DIR")).join("src").join(layer),
        ));
        assert!(!files.is_empty());
        for file in files {
            let text = std::fs::read_to_string(&file).unwrap();
            let above =
                LAYERS[..depth].iter().find(|above| text.contains(&format!("crate::{above}")));
            assert_eq!(above, None, "{}", file.display());
        }
    }
}
