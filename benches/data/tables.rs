//! Times each table operator and `report` on 100,000 and 1,000,000 rows, in 1 GB of address space.

use std::io::{BufWriter, Write};
use std::process::Stdio;
use std::time::Instant;

use serde_json::json;
use wait4::Wait4;

use crate::common::{Project, limits};

const SIZES: [usize; 2] = [100_000, 1_000_000];

/// Each stage needs only earlier ones, so that running it alone times it alone.
const STAGES: &str = "load: {op: data.load, with: {source: rows.jsonl}}
    load_csv: {op: data.load, with: {source: rows.csv}}
    map: {op: data.map, inputs: {data: load}, with: {columns: {score: '{{ 1 - score }}'}}}
    filter: {op: data.filter, inputs: {data: load}, with: {where: score >= 0.1}}
    sample: {op: data.sample, inputs: {data: load_csv}}
    split: {op: data.split, inputs: {data: load}, with: {parts: {a: 9, b: 1}, group_by: question, stratify: label}}
    mix: {op: data.mix, inputs: {data: [load, map]}, with: {weights: [2, 1]}}
    exclude: {op: data.exclude, inputs: {data: load, other: filter}}
    exclude_ngram: {op: data.exclude, inputs: {data: load, other: split.b}, with: {ngram: 3}}
    dedup: {op: data.dedup, inputs: {data: load}}
    top: {op: data.top, inputs: {data: load}, with: {by: question}}
    join: {op: data.join, inputs: {data: load, other: map}}
    few_shot: {op: data.few_shot, inputs: {data: load, examples: map}, with: {count: 2, draw: per_row}}
    format: {op: data.format, inputs: {data: load}, with: {from: alpaca}}
    pairs: {op: data.pairs, inputs: {data: load}}
    command: {op: data.command, inputs: {data: load}, with: {run: [cat]}}
    tokenize: {op: data.tokenize, inputs: {model: base, data: load}}
    grade: {op: eval.grade, inputs: {data: load}, with: {grader: exact, by: label}}
    classification: {op: eval.classification, inputs: {data: load}, with: {answer: label}}
    compare: {op: eval.compare, inputs: {results: [load, map]}}
    threshold_sweep: {op: eval.threshold_sweep, inputs: {direct: load, searched: map}}";

fn project(rows: usize) -> Project {
    let project = Project::with_model(STAGES);
    let create = |name| BufWriter::new(std::fs::File::create(project.path(name)).unwrap());
    let (mut jsonl, mut csv) = (create("rows.jsonl"), create("rows.csv"));
    writeln!(csv, "text,n").unwrap();
    for n in 0..rows {
        let row = json!({
            "question": format!("What is {n} plus 7?"), "answer": (n + 7).to_string(),
            "prompt": format!("{}?", n / 2), "completion": (n + 7 + n % 3).to_string(),
            "instruction": "Add.", "output": "7", "label": n % 20, "prediction": n % 19,
            "score": (n % 101) as f64 / 100.0, "confidence": (n % 997) as f64 / 997.0,
        });
        writeln!(jsonl, "{row}").unwrap();
        writeln!(csv, "row {n:07},{n}").unwrap();
    }
    for file in [jsonl, csv] {
        file.into_inner().unwrap().sync_all().unwrap();
    }
    project
}

/// Returns the time and the peak memory of a command, as two cells of a table.
fn measure(project: &Project, arguments: &str) -> String {
    let mut command = limits::capped(project, arguments);
    let start = Instant::now();
    let ended =
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap().wait4().unwrap();
    assert!(ended.status.success(), "`{arguments}` failed");
    format!("{:8.2} s{:6.0} MB", start.elapsed().as_secs_f64(), ended.rusage.maxrss as f64 / 1e6)
}

pub fn print_table() {
    let projects = SIZES.map(project);
    println!("\nUnder a cap of 1 GB{:12} rows{:14} rows", SIZES[0], SIZES[1]);
    let stages = STAGES.lines().filter_map(|line| line.trim().split(':').next());
    let runs =
        stages.map(|stage| (stage, format!("run p.yaml {stage} --allow-commands --threads 2")));
    for (name, arguments) in runs.chain([("report", "report p.yaml".to_owned())]) {
        let [small, large] = projects.each_ref().map(|project| measure(project, &arguments));
        println!("{name:17}{small}{large}");
    }
}
