//! `tunegraph graph` prints the graph of stages as text, Mermaid or DOT.

use std::io::Write;

use crate::cli::args::{PipelineArgs, all_stages};
use crate::cli::command_error::CommandError;
use crate::cli::progress::WarningPrinter;
use crate::cli::terminal;
use crate::engine::{Engine, RunOptions};
use crate::report::stage_graph::{self, StageNode};

/// The fill colour of a node for each status.
const STATUS_COLOURS: [(&str, &str); 4] =
    [("cached", "#dcefe0"), ("pinned", "#eadcf3"), ("stale", "#fbe7c2"), ("waiting", "#eeeeee")];

/// Print the graph of a pipeline's stages, and whether each one is cached
#[derive(clap::Args)]
pub struct GraphArgs {
    #[command(flatten)]
    pipeline: PipelineArgs,
    /// The output format
    #[arg(long, default_value = "text")]
    format: GraphFormat,
    /// Show each arm of a matrix as its own node, instead of one node for the whole stage
    #[arg(long)]
    arms: bool,
}

/// The values of `--format`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum GraphFormat {
    /// One line for each stage, with its inputs
    Text,
    /// A Mermaid flowchart
    Mermaid,
    /// A Graphviz DOT file
    Dot,
}

pub fn cmd_graph(args: &GraphArgs) -> Result<(), CommandError> {
    let workflow = args.pipeline.load_workflow()?;
    let store = args.pipeline.store()?;
    let options = RunOptions { needs_current_versions: true, ..args.pipeline.run_options() };
    let outcomes =
        Engine::new(&workflow, &store, &WarningPrinter, options).plan(&all_stages(&workflow));
    let nodes = stage_graph::build_nodes(&workflow, &outcomes, args.arms);
    let lines = match args.format {
        GraphFormat::Text => text_lines(&nodes),
        GraphFormat::Mermaid => mermaid_lines(&nodes),
        GraphFormat::Dot => dot_lines(&nodes),
    };
    writeln!(anstream::stdout(), "{}", lines.join("\n"))?;
    Ok(())
}

fn text_lines(nodes: &[StageNode]) -> Vec<String> {
    let title_width = nodes.iter().map(|node| node.title().chars().count()).max().unwrap_or(0);
    let op_width = nodes.iter().map(|node| node.outcome.op.chars().count()).max().unwrap_or(0);
    let mut lines = vec![];
    for node in nodes {
        let mut detail = format!("{:op_width$}  ", node.outcome.op);
        let inputs: Vec<&str> = node.inputs.iter().map(|&input| nodes[input].name).collect();
        if !inputs.is_empty() {
            detail += &format!("← {}", inputs.join(", "));
        }
        if let Some(tally) = &node.mixed_statuses {
            detail += &format!("  ({tally})");
        }
        let status = terminal::styled_status(node.outcome);
        lines.push(terminal::stage_line(status, &node.title(), title_width, &detail));
    }
    lines
}

fn mermaid_lines(nodes: &[StageNode]) -> Vec<String> {
    let mut lines = vec!["flowchart TD".to_owned()];
    for (index, node) in nodes.iter().enumerate() {
        let label = node_label(node, "<br>");
        lines.push(format!("  n{index}[\"{label}\"]:::{}", node.outcome.status_label()));
    }
    lines.extend(edge_lines(nodes, "-->"));
    for (status, colour) in STATUS_COLOURS {
        lines.push(format!("  classDef {status} fill:{colour},stroke:#888,color:#111"));
    }
    lines
}

fn dot_lines(nodes: &[StageNode]) -> Vec<String> {
    let mut lines = vec![
        "digraph pipeline {".to_owned(),
        "  node [shape=box style=\"rounded,filled\" fontname=sans]".to_owned(),
    ];
    for (index, node) in nodes.iter().enumerate() {
        let label = node_label(node, "\\n");
        let colour = STATUS_COLOURS
            .iter()
            .find(|(status, _)| *status == node.outcome.status_label())
            .map_or("white", |(_, colour)| colour);
        lines.push(format!("  n{index} [label=\"{label}\" fillcolor=\"{colour}\"]"));
    }
    lines.extend(edge_lines(nodes, "->"));
    lines.push("}".to_owned());
    lines
}

fn edge_lines(nodes: &[StageNode], arrow: &str) -> Vec<String> {
    let mut lines = vec![];
    for (index, node) in nodes.iter().enumerate() {
        for input in &node.inputs {
            lines.push(format!("  n{input} {arrow} n{index}"));
        }
    }
    lines
}

/// Returns a node's title, operator and status. It needs no escaping, because a stage's name cannot
/// hold anything that Mermaid or DOT would read as syntax inside quotes.
fn node_label(node: &StageNode, line_break: &str) -> String {
    let status = node.mixed_statuses.clone().unwrap_or(node.outcome.status_label());
    [node.title(), node.outcome.op.to_owned(), status].join(line_break)
}
