//! Runs PIQA and ARC-Easy through `eval.choices` and through lm-eval, and prints accuracy and time.
//! `docs/results/tasks.md` has the method.

#![expect(clippy::print_stdout, reason = "the table is what it is for")]

#[path = "../tests/common/mod.rs"]
mod common;

use std::path::PathBuf;
use std::process::Command;

use clap::Parser;
use serde_json::{Value, json};

use self::common::{Project, finish};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M";

#[derive(Parser)]
struct Arguments {
    /// A folder with piqa.jsonl and arc_easy.jsonl
    data: PathBuf,
    /// Use only the first rows of each file
    #[arg(long)]
    rows: Option<usize>,
    /// lm-eval runs once with each of these batch sizes
    #[arg(long, value_delimiter = ',')]
    batch_sizes: Vec<usize>,
    /// tunegraph's precision
    #[arg(long, default_value = "bf16")]
    precision: String,
    /// lm-eval's dtype. Use float32 on a CPU without BF16 instructions, where it is the faster one
    #[arg(long, default_value = "bfloat16")]
    dtype: String,
    /// cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// A benchmark's file, and the Jinja templates with which both sides read a row of it.
struct Task {
    name: &'static str,
    prompt: &'static str,
    choices: &'static str,
    answer_column: &'static str,
}

const TASKS: [Task; 2] = [
    Task {
        name: "piqa",
        prompt: "Question: {{goal}}\nAnswer:",
        choices: "{{[sol1, sol2]}}",
        answer_column: "label",
    },
    Task {
        name: "arc_easy",
        prompt: "{{query}}\nAnswer:",
        choices: "{{choices}}",
        answer_column: "gold",
    },
];

struct Outcome {
    accuracy: f64,
    accuracy_norm: f64,
    seconds: f64,
}

fn ours(project: &Project, task: &Task, precision: &str) -> Outcome {
    let answer = format!("{{{{ {} }}}}", task.answer_column);
    let columns = json!({"prompt": task.prompt, "choices": task.choices, "answer": answer});
    project.pipeline(&format!(
        "base: {{op: model.load, with: {{source: {MODEL}, precision: {precision}}}}}
         rows: {{op: data.load, with: {{source: rows.jsonl}}}}
         questions: {{op: data.map, inputs: {{data: rows}}, with: {{columns: {columns}}}}}
         scored: {{op: eval.choices, inputs: {{model: base, data: questions}}, with: {{answer_is: index}}}}"
    ));
    let report = project.run("");
    Outcome {
        accuracy: report.metric("scored", "accuracy"),
        accuracy_norm: report.metric("scored", "accuracy_norm"),
        seconds: report.0["scored"]["seconds"].as_f64().unwrap(),
    }
}

fn lm_eval(project: &Project, task: &Task, dtype: &str, batch_size: usize) -> Outcome {
    let request = json!({
        "model": MODEL,
        "dtype": dtype,
        "batch_size": batch_size,
        "file": project.path("rows.jsonl"),
        "task": {
            "output_type": "multiple_choice",
            "doc_to_text": task.prompt,
            "doc_to_choice": task.choices,
            "doc_to_target": task.answer_column,
        },
    });
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/reference/likelihood.py");
    let (printed, _) = finish(Command::new("python3").arg(script).arg(request.to_string()), 0);
    let result: Value = printed.lines().last().unwrap().parse().unwrap();
    let number = |name: &str| result[name].as_f64().unwrap();
    Outcome {
        accuracy: number("acc"),
        accuracy_norm: number("acc_norm"),
        seconds: number("seconds"),
    }
}

fn main() {
    let arguments = Arguments::parse();
    println!("{:32}{:>10}{:>15}{:>9}{:>8}", "", "accuracy", "accuracy_norm", "seconds", "ratio");
    for task in &TASKS {
        let project = Project::new("");
        let text = std::fs::read_to_string(arguments.data.join(format!("{}.jsonl", task.name)));
        let rows = text.as_ref().unwrap().lines().take(arguments.rows.unwrap_or(usize::MAX));
        project.write("rows.jsonl", Vec::from_iter(rows).join("\n"));

        let own = ours(&project, task, &arguments.precision);
        let print = |side: &str, Outcome { accuracy, accuracy_norm, seconds }: &Outcome| {
            let ratio = seconds / own.seconds;
            println!(
                "{:10}{side:22}{accuracy:10.4}{accuracy_norm:15.4}{seconds:9.1}{ratio:7.2}×",
                task.name
            );
        };
        print("tunegraph", &own);
        for &batch_size in &arguments.batch_sizes {
            let theirs = lm_eval(&project, task, &arguments.dtype, batch_size);
            print(&format!("lm-eval, batch {batch_size}"), &theirs);
        }
    }
}
