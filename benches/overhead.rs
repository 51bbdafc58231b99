//! Times the engine itself, on trivial stages. `docs/results/performance.md` has the method.

#![expect(clippy::print_stdout, reason = "the tables are what it is for")]

#[path = "../tests/common/mod.rs"]
mod common;

use std::io::Write;
use std::process::Command;
use std::time::Instant;

use clap::Parser;

use self::common::{Project, finish};

#[derive(Parser)]
struct Arguments {
    /// Also time `snakemake` and `dvc`, which must be on the path
    #[arg(long)]
    peers: bool,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Clone, Copy, Debug)]
enum Tool {
    Tunegraph,
    Snakemake,
    Dvc,
}

impl Tool {
    /// Ten chains that start at one file. Each stage writes one row that no other stage writes.
    fn project(self, stages: usize) -> Project {
        let project = Project::new("");
        project.write("s0", "{\"n\": 0}\n");
        let each = |stage: fn(usize, usize) -> String| {
            String::from_iter((1..=stages).map(|n| stage(n, n.saturating_sub(10))))
        };
        match self {
            Self::Tunegraph => {
                let maps = each(|n, from| {
                    format!(
                        "s{n}: {{op: data.map, inputs: {{data: s{from}}}, with: {{columns: {{n: {n}}}}}}}\n"
                    )
                });
                project
                    .pipeline(&(maps + "s0: {op: data.load, with: {source: s0, format: jsonl}}"));
            }
            Self::Snakemake => {
                let rules = each(|n, from| {
                    format!(
                        "rule s{n}:\n  input: 's{from}'\n  output: 's{n}'\n  shell: 'sed s/[0-9]/{n}/ s{from} > s{n}'\n"
                    )
                });
                project.write(
                    "Snakefile",
                    format!(
                        "rule all:\n  input: [f's{{n + 1}}' for n in range({stages})]\n{rules}"
                    ),
                );
            }
            Self::Dvc => {
                let rules = each(|n, from| {
                    format!(
                        "  s{n}: {{cmd: 'sed s/[0-9]/{n}/ s{from} > s{n}', deps: [s{from}], outs: [s{n}]}}\n"
                    )
                });
                project.write("dvc.yaml", format!("stages:\n{rules}"));
                for setup in ["init --no-scm", "config core.check_update false"] {
                    finish(&mut peer(&project, &format!("dvc {setup}")), 0);
                }
            }
        }
        project
    }

    fn time(self, project: &Project) -> f64 {
        let mut command = match self {
            Self::Tunegraph => project.command("run p.yaml"),
            Self::Snakemake => peer(project, "snakemake --cores all"),
            Self::Dvc => peer(project, "dvc repro"),
        };
        let start = Instant::now();
        finish(&mut command, 0);
        start.elapsed().as_secs_f64()
    }

    /// A cold run, and then a fully cached one.
    fn both(self, stages: usize) -> [f64; 2] {
        let project = self.project(stages);
        [self.time(&project), self.time(&project)]
    }
}

fn peer(project: &Project, line: &str) -> Command {
    let (program, arguments) = line.split_once(' ').unwrap();
    let mut command = Command::new(program);
    command.args(arguments.split(' ')).current_dir(project.path("")).env("DVC_NO_ANALYTICS", "1");
    command
}

fn median(times: impl Iterator<Item = f64>) -> f64 {
    let mut times = Vec::from_iter(times);
    times.sort_by(f64::total_cmp);
    times[times.len() / 2]
}

fn medians(rounds: &[[f64; 2]]) -> [f64; 2] {
    [0, 1].map(|which| median(rounds.iter().map(|both| both[which])))
}

/// Times a fully cached run whose source file has this many megabytes.
fn with_input(megabytes: usize, rounds: usize) -> f64 {
    let project = Tool::Tunegraph.project(100);
    let row = format!("{{\"text\": \"{}\"}}\n", "x".repeat(1_000_000 - 13));
    let mut file = std::fs::File::create(project.path("large.jsonl")).unwrap();
    (0..megabytes).for_each(|_| file.write_all(row.as_bytes()).unwrap());
    file.sync_all().unwrap();
    let stages = String::from_utf8(project.read("p.yaml")).unwrap();
    project.write("p.yaml", stages + "  large: {op: data.load, with: {source: large.jsonl}}\n");
    Tool::Tunegraph.time(&project);
    median((0..rounds).map(|_| Tool::Tunegraph.time(&project)))
}

fn main() {
    let Arguments { peers, rounds, .. } = Arguments::parse();
    let tools = &[Tool::Tunegraph, Tool::Snakemake, Tool::Dvc][..if peers { 3 } else { 1 }];
    let mut times = vec![vec![]; tools.len()];
    for _ in 0..rounds {
        tools.iter().zip(&mut times).for_each(|(tool, times)| times.push(tool.both(100)));
    }
    println!(
        "Medians of {rounds} rounds\n\n{:16}{:>18}{:>18}",
        "100 stages", "cold", "nothing to do"
    );
    let ours = medians(&times[0]);
    for (tool, times) in tools.iter().zip(&times) {
        let cells = medians(times)
            .into_iter()
            .zip(ours)
            .map(|(own, ours)| format!("{own:9.4} s{:6.0}×", own / ours));
        println!("{:16}{}", format!("{tool:?}"), String::from_iter(cells));
    }

    println!("\nFor each stage");
    for stages in [1000, 10_000] {
        let times = medians(&Vec::from_iter((0..rounds).map(|_| Tool::Tunegraph.both(stages))));
        let cells = times.map(|time| format!("{:15.3} ms", time * 1000.0 / stages as f64));
        println!("{:16}{}", format!("{stages} stages"), cells.concat());
    }

    println!("\nWith an unchanged input");
    for megabytes in [1, 4000] {
        println!("{:34}{:16.4} s", format!("of {megabytes} MB"), with_input(megabytes, rounds));
    }
}
