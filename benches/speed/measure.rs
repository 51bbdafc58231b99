//! One run of one side, in a process of its own so that its peak memory is its own.

use std::fmt;
use std::io::read_to_string;
use std::path::absolute;
use std::process::{Command, Stdio};

use serde_json::Value;
use wait4::Wait4;

use crate::Arguments;
use crate::common::{Project, Report};
use crate::workloads::{Peer, Workload};

pub struct Figures {
    pub rate: f64,
    pub gigabytes: f64,
}

impl Figures {
    pub fn median(runs: &[Self]) -> Self {
        let median = |figure: fn(&Self) -> f64| {
            let mut values = Vec::from_iter(runs.iter().map(figure));
            *values.select_nth_unstable_by(runs.len() / 2, f64::total_cmp).1
        };
        Self { rate: median(|run| run.rate), gigabytes: median(|run| run.gigabytes) }
    }
}

impl fmt::Display for Figures {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:8.1}{:6.2} GB", self.rate, self.gigabytes)
    }
}

fn run(project: &Project, command: &mut Command, rate: impl Fn(&str) -> f64) -> Figures {
    let log = std::fs::File::create(project.path("log")).unwrap();
    let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let printed = read_to_string(child.stdout.take().unwrap()).unwrap();
    let ended = child.wait4().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&project.read("log")));
    Figures { rate: rate(&printed), gigabytes: ended.rusage.maxrss as f64 / 1e9 }
}

fn last_line(printed: &str, field: &str) -> f64 {
    let last: Value = serde_json::from_str(printed.trim().lines().last().unwrap()).unwrap();
    last[field].as_f64().unwrap()
}

pub fn ours(project: &Project, workload: Workload) -> Figures {
    let name = workload.name();
    let mut command = project.command(&format!("run p.yaml {name} --force {name} --json"));
    run(project, &mut command, |printed| workload.rate(&Report::parse(printed)))
}

pub fn peer(project: &Project, workload: Workload, arguments: &Arguments) -> Option<Figures> {
    Some(match workload.peer() {
        Peer::PyTorch(job) => {
            let mut command = Command::new("python3");
            command.arg(absolute(arguments.peer.as_ref()?).unwrap()).args(job.split(' '));
            command.current_dir(project.path(""));
            run(project, &mut command, |printed| last_line(printed, "tokens_per_second"))
        }
        Peer::Llama { sequences, field } => {
            let threads = std::thread::available_parallelism().unwrap();
            let job = format!("-t {threads} -npp 64 -ntg 32 -npl {sequences} -c 8192");
            let mut command = Command::new(arguments.llama.as_ref()?);
            command.arg("-m").arg(arguments.gguf.as_ref()?).args(job.split(' '));
            command.args(["--output-format", "jsonl"]);
            run(project, &mut command, |printed| last_line(printed, field))
        }
    })
}
