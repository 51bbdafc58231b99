//! Times the binary on each workload, alternating with a peer if one is given.
//! `docs/results/performance.md` has the method.

#![expect(clippy::print_stdout, reason = "the table is what it is for")]

#[path = "../../tests/common/mod.rs"]
mod common;
mod inputs;
mod measure;
mod random_models;
mod workloads;

use std::path::PathBuf;

use clap::Parser;

use self::measure::{Figures, PeerRuns};

#[derive(Parser)]
struct Arguments {
    /// [default: all but those of Qwen3.5 and Gemma 4, and those that are sized for a GPU]
    workloads: Vec<String>,
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// A folder with short.jsonl, long.jsonl and prompts.jsonl, in place of made-up rows
    #[arg(long, value_name = "DIR")]
    rows: Option<PathBuf>,
    /// The PyTorch side: benches/peer.py
    #[arg(long, value_name = "SCRIPT")]
    peer: Option<PathBuf>,
    /// The folder of llama-batched-bench and llama-quantize
    #[arg(long, value_name = "DIR", requires = "gguf")]
    llama: Option<PathBuf>,
    /// SmolLM2-1.7B-Instruct in bf16, for llama.cpp
    #[arg(long, value_name = "FILE")]
    gguf: Option<PathBuf>,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let arguments = Arguments::parse();
    let mut workloads = workloads::all();
    let names = Vec::from_iter(workloads.iter().map(|workload| workload.name.clone()));
    assert!(arguments.workloads.iter().all(|name| names.contains(name)), "choose from {names:?}");
    workloads.retain(|workload| match &arguments.workloads[..] {
        [] => workload.is_default,
        named => named.contains(&workload.name),
    });
    let project = inputs::project(arguments.rows.as_deref());
    let mut peer_runs = PeerRuns::new(&project, &arguments);
    println!("Tokens a second and peak memory: medians of {} rounds\n", arguments.rounds);
    println!("{:22}{:>8}{:>9}{:>8}{:>9}{:>8}{:>8}", "", "ours", "", "peer", "", "speed", "memory");
    for workload in &workloads {
        inputs::prepare_model(&project, workload);
        let (mut ours, mut theirs) = (vec![], vec![]);
        // A workload with no peer is there for its memory, which does not vary.
        for round in 0..if workload.peer.is_some() { arguments.rounds } else { 1 } {
            ours.push(measure::ours(&project, workload));
            theirs.extend(peer_runs.measure(workload, round));
        }
        let ours = Figures::median(&ours);
        print!("{:22}{ours}", workload.name);
        if !theirs.is_empty() {
            let theirs = Figures::median(&theirs);
            let (speed, memory) = (ours.rate / theirs.rate, ours.gigabytes / theirs.gigabytes);
            print!("{theirs}{speed:7.2}×{memory:7.2}×");
        }
        println!();
    }
    if let Some(rate) = peer_runs.matmul_gflops() {
        println!("\nPyTorch's matrix product: {rate:.0} GFLOP/s");
    }
}
