//! Times load, map, filter and split on millions of rows, each table operator, and the rejection of oversized input.
//! `docs/results/performance.md` has the method.

#![expect(clippy::print_stdout, reason = "the tables are what it is for")]

#[path = "../../tests/common/mod.rs"]
mod common;
mod tables;

use std::io::{BufWriter, Write};
use std::process::{Command, Stdio};
use std::time::Instant;

use clap::Parser;
use wait4::Wait4;

use self::common::{Project, limits};

#[derive(Parser)]
struct Arguments {
    /// Also time Python's `datasets`
    #[arg(long)]
    peer: bool,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn project(rows: usize) -> Project {
    let project = Project::new(
        "rows: {op: data.load, with: {source: rows.jsonl}}
        asked: {op: data.map, inputs: {data: rows}, with: {columns: {prompt: 'Question: {{ question }}'}}}
        kept: {op: data.filter, inputs: {data: asked}, with: {where: score >= 0.1}}
        split: {op: data.split, inputs: {data: kept}, with: {parts: {train: 0.9, test: 0.1}}}",
    );
    let mut file = BufWriter::new(std::fs::File::create(project.path("rows.jsonl")).unwrap());
    for n in 0..rows {
        let (answer, score) = (n + 7, n % 100);
        writeln!(
            file,
            r#"{{"question": "What is {n} plus 7?", "answer": "{answer}", "score": 0.{score:02}}}"#
        )
        .unwrap();
    }
    file.into_inner().unwrap().sync_all().unwrap();
    project
}

fn measure(name: &str, rows: usize, command: &mut Command) {
    let start = Instant::now();
    let ended =
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap().wait4().unwrap();
    assert!(ended.status.success(), "{name} failed");
    let (seconds, megabytes) = (start.elapsed().as_secs_f64(), ended.rusage.maxrss as f64 / 1e6);
    println!(
        "{name:10}{rows:9} rows{seconds:8.1} s{:9.0} rows/s{megabytes:7.0} MB",
        rows as f64 / seconds
    );
}

fn main() {
    let Arguments { peer, .. } = Arguments::parse();
    for rows in [500_000, 5_000_000] {
        let project = project(rows);
        measure("tunegraph", rows, &mut project.command("run p.yaml"));
        if peer {
            let script = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/data_peer.py");
            measure(
                "datasets",
                rows,
                Command::new("python3").arg(script).current_dir(project.path("")),
            );
        }
    }
    tables::print_table();
    println!("\nRefused under a cap of 1 GB");
    for excess in limits::all() {
        let start = Instant::now();
        assert!(excess.refusal().contains(excess.says));
        println!("{:22}{:6.2} s", excess.name, start.elapsed().as_secs_f64());
    }
}
