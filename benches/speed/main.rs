//! Times the binary on each workload, alternating with a peer if one is given.
//! `docs/results/performance.md` has the method.

#![expect(clippy::print_stdout, reason = "the table is what it is for")]

#[path = "../../tests/common/mod.rs"]
mod common;
mod measure;
mod workloads;

use std::path::PathBuf;

use clap::{Parser, ValueEnum};

use self::measure::Figures;
use self::workloads::Workload;

#[derive(Parser)]
struct Arguments {
    /// [default: all but the large ones]
    workloads: Vec<Workload>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// A folder with short.jsonl, long.jsonl and prompts.jsonl, in place of made-up rows
    #[arg(long, value_name = "DIR")]
    rows: Option<PathBuf>,
    /// The PyTorch side: benches/peer.py
    #[arg(long, value_name = "SCRIPT")]
    peer: Option<PathBuf>,
    /// The path of llama-batched-bench
    #[arg(long, value_name = "PROGRAM", requires = "gguf")]
    llama: Option<PathBuf>,
    /// SmolLM2-135M in bf16, for llama.cpp
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let mut arguments = Arguments::parse();
    if arguments.workloads.is_empty() {
        arguments.workloads.extend(Workload::value_variants());
        arguments.workloads.retain(|workload| !workload.is_large());
    }
    let project = workloads::project(arguments.rows.as_deref());
    println!("Tokens a second and peak memory: medians of {} rounds\n", arguments.rounds);
    println!("{:10}{:>8}{:>9}{:>8}{:>9}{:>8}{:>8}", "", "ours", "", "peer", "", "speed", "memory");
    for workload in &arguments.workloads {
        workload.prepare(&project);
        let (mut ours, mut theirs) = (vec![], vec![]);
        for _ in 0..arguments.rounds {
            ours.push(measure::ours(&project, *workload));
            theirs.extend(measure::peer(&project, *workload, &arguments));
        }
        let ours = Figures::median(&ours);
        print!("{:10}{ours}", workload.name());
        if !theirs.is_empty() {
            let theirs = Figures::median(&theirs);
            let (speed, memory) = (ours.rate / theirs.rate, ours.gigabytes / theirs.gigabytes);
            print!("{theirs}{speed:7.2}×{memory:7.2}×");
        }
        println!();
    }
}
