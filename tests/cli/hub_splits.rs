//! Subsets and splits of a data set, against a hub on loopback.

use serde_json::json;

use crate::common::server::{Reply, Server};
use crate::common::*;

const CARD: &str = "---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: extra
  data_files: extra/*.csv
---
";

/// Serves `files`. The README is `CARD`, and each other file has one row, which holds its path.
fn hub(files: &'static [&'static str]) -> Server {
    Server::new(move |heard, _| {
        let entries = files
            .iter()
            .map(|path| json!({"type": "file", "path": path, "oid": path.replace('/', "")}));
        match heard.path.split_once("/resolve/c0ffee/") {
            Some((_, "README.md")) => Reply::new(200, CARD),
            Some((_, path)) => Reply::new(200, format!("text\n{path}\n")),
            None if heard.path.contains("/tree/") => {
                Reply::new(200, json!(Vec::from_iter(entries)))
            }
            None => Reply::new(200, json!({"sha": "c0ffee"})),
        }
    })
}

/// Returns the rows as CSV, or the error if `status` is not 0.
fn load(hub: &Server, with: &str, status: i32) -> String {
    let project = Project::new(&format!(
        "rows: {{op: data.load, with: {{source: 'hf://datasets/owner/set', {with}}}}}"
    ));
    let run = |arguments: &str| {
        let mut command = project.command(arguments);
        finish(command.env("HF_ENDPOINT", &hub.url).env("HF_HOME", project.path("hf")), status)
    };
    let (_, error) = run("run p.yaml");
    if status == 0 { run("show p.yaml rows --format csv").0.replace("\r\n", "\n") } else { error }
}

#[test]
fn the_card_says_which_files_make_a_split() {
    let hub = hub(&[
        "README.md",
        "main/train-0.csv",
        "main/train-1.csv",
        "main/test-0.csv",
        "extra/a.csv",
    ]);
    assert_says(
        &load(&hub, "subset: main, split: train", 0),
        &["text\nmain/train-0.csv\nmain/train-1.csv\n"],
    );
    assert_says(&load(&hub, "subset: extra", 0), &["text\nextra/a.csv\n"]);
    assert_says(&load(&hub, "split: test", 1), &["`subset`", "`main`", "`extra`"]);
    assert_says(&load(&hub, "subset: main", 1), &["`split`", "`train`", "`test`"]);
    assert_says(&load(&hub, "subset: main, split: tset", 1), &["no split `tset`", "`test`"]);
}

#[test]
fn with_no_card_the_file_names_say_it() {
    let hub = hub(&["train.csv", "dev.csv", "latest.csv"]);
    assert!(load(&hub, "split: validation", 0).ends_with("text\ndev.csv\n"));
    assert_says(&load(&hub, "split: test", 1), &["no split `test`"]);
}
