//! One run of one side, in a process of its own so that its peak memory is its own.

use std::collections::HashMap;
use std::fmt;
use std::io::read_to_string;
use std::path::{PathBuf, absolute};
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

/// What a process printed, and its peak memory.
struct Finished {
    printed: String,
    gigabytes: f64,
}

fn run(project: &Project, command: &mut Command) -> Finished {
    // On Linux a child starts with this process's peak memory as its own, so that is reset.
    let _ = std::fs::write("/proc/self/clear_refs", "5");
    let log = std::fs::File::create(project.path("log")).unwrap();
    let mut child = command.stdout(Stdio::piped()).stderr(log).spawn().unwrap();
    let printed = read_to_string(child.stdout.take().unwrap()).unwrap();
    let ended = child.wait4().unwrap();
    assert!(ended.status.success(), "{}", String::from_utf8_lossy(&project.read("log")));
    Finished { printed, gigabytes: ended.rusage.maxrss as f64 / 1e9 }
}

impl Finished {
    fn last_line(&self, field: &str) -> f64 {
        let last: Value = self.printed.trim().lines().last().unwrap().parse().unwrap();
        last[field].as_f64().unwrap()
    }
}

pub fn ours(project: &Project, workload: &Workload) -> Figures {
    let (stage, settings) = (workload.stage, workload.settings());
    let arguments = format!("run p.yaml {stage} --force {stage} --json {settings}");
    let Finished { printed, gigabytes } = run(project, &mut project.command(&arguments));
    Figures { rate: workload.rate(&Report::parse(&printed)), gigabytes }
}

/// Runs the peers. Workloads whose peer has the same command share its run in each round.
pub struct PeerRuns<'a> {
    project: &'a Project,
    arguments: &'a Arguments,
    finished: HashMap<(String, usize), Finished>,
}

impl<'a> PeerRuns<'a> {
    pub fn new(project: &'a Project, arguments: &'a Arguments) -> Self {
        Self { project, arguments, finished: HashMap::new() }
    }

    pub fn measure(&mut self, workload: &Workload, round: usize) -> Option<Figures> {
        let (mut command, field) = match workload.peer? {
            Peer::PyTorch(job) => {
                (self.python(&format!("{job} --model {}", workload.model))?, "tokens_per_second")
            }
            Peer::Llama { sequences, field } => {
                let threads = std::thread::available_parallelism().unwrap();
                let context = 128 * sequences;
                let job = format!("-t {threads} -npp 64 -ntg 32 -npl {sequences} -c {context}");
                let mut command = self.llama("llama-batched-bench")?;
                command.arg("-m").arg(self.gguf(workload.precision)?).args(job.split(' '));
                command.args(["--output-format", "jsonl"]);
                (command, field)
            }
        };
        let finished = (self.finished.entry((format!("{command:?}"), round)))
            .or_insert_with(|| run(self.project, &mut command));
        Some(Figures { rate: finished.last_line(field), gigabytes: finished.gigabytes })
    }

    /// Returns the machine's arithmetic ceiling, in the dtype that the PyTorch peer uses.
    pub fn matmul_gflops(&self) -> Option<f64> {
        Some(run(self.project, &mut self.python("matmul")?).last_line("gflops"))
    }

    fn python(&self, arguments: &str) -> Option<Command> {
        let mut command = Command::new("python3");
        command.arg(absolute(self.arguments.peer.as_ref()?).unwrap()).args(arguments.split(' '));
        command.current_dir(self.project.path(""));
        Some(command)
    }

    fn llama(&self, program: &str) -> Option<Command> {
        Some(Command::new(self.arguments.llama.as_ref()?.join(program)))
    }

    /// Returns the model in llama.cpp's counterpart of `precision`, as its own tool quantises it.
    fn gguf(&self, precision: &str) -> Option<PathBuf> {
        let original = self.arguments.gguf.clone()?;
        let quantization = match precision {
            "int8" => "Q8_0",
            "int4" => "Q4_0",
            _ => return Some(original),
        };
        let path = self.project.path(format!("{quantization}.gguf"));
        if !path.exists() {
            run(
                self.project,
                self.llama("llama-quantize")?.arg(original).arg(&path).arg(quantization),
            );
        }
        Some(path)
    }
}
