use std::io::Write;

use super::display;
use super::failure::Failure;
use super::progress::Warnings;
use super::project::Project;
use crate::engine::Engine;
use crate::report::outline::{Node, outline};

const FILLS: [(&str, &str); 4] =
    [("cached", "#dcefe0"), ("pinned", "#eadcf3"), ("stale", "#fbe7c2"), ("waiting", "#eeeeee")];

/// Print the graph of stages, with the state of each in the cache
#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    project: Project,
    #[arg(long, default_value = "text")]
    format: Format,
    /// Show each arm of a matrix on its own
    #[arg(long)]
    arms: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Mermaid,
    Dot,
}

pub fn graph(Arguments { project, format, arms }: Arguments) -> Result<(), Failure> {
    let (workflow, store) = (project.workflow()?, project.store()?);
    let all = Vec::from_iter(0..workflow.stages.len());
    let outcomes = Engine::new(&workflow, &store, &Warnings, project.options()).plan(&all);
    let nodes = outline(&workflow, &outcomes, arms);
    let lines = match format {
        Format::Text => text(&nodes),
        Format::Mermaid => mermaid(&nodes),
        Format::Dot => dot(&nodes),
    };
    Ok(writeln!(anstream::stdout(), "{}", lines.join("\n"))?)
}

fn text(nodes: &[Node]) -> Vec<String> {
    let widest = |text: fn(&Node) -> String| {
        nodes.iter().map(|node| text(node).chars().count()).max().unwrap_or(0)
    };
    let (width, op_width) = (widest(|node| node.title()), widest(|node| node.state.op.to_owned()));
    let line = |node: &Node| {
        let inputs = Vec::from_iter(node.inputs.iter().map(|&input| nodes[input].name)).join(", ");
        let arrow = if inputs.is_empty() { "" } else { "← " };
        let mixed = node.mixed.as_ref().map(|tally| format!("  ({tally})")).unwrap_or_default();
        let detail = format!("{:op_width$}  {arrow}{inputs}{mixed}", node.state.op);
        display::stage_line(display::status(node.state), &node.title(), width, &detail)
    };
    nodes.iter().map(line).collect()
}

fn edges<'a>(nodes: &'a [Node], arrow: &'a str) -> impl Iterator<Item = String> {
    let each = nodes.iter().enumerate();
    each.flat_map(move |(index, node)| {
        node.inputs.iter().map(move |input| format!("  n{input} {arrow} n{index}"))
    })
}

// A stage's name has nothing in it that either format would read as syntax inside quotes.
fn label(node: &Node, new_line: &str) -> String {
    [node.title(), node.state.op.to_owned(), node.mixed.clone().unwrap_or(node.state.word())]
        .join(new_line)
}

fn mermaid(nodes: &[Node]) -> Vec<String> {
    let mut lines = vec!["flowchart TD".to_owned()];
    lines.extend(nodes.iter().enumerate().map(|(index, node)| {
        format!("  n{index}[\"{}\"]:::{}", label(node, "<br>"), node.state.word())
    }));
    lines.extend(edges(nodes, "-->"));
    lines.extend(
        FILLS.map(|(state, fill)| format!("  classDef {state} fill:{fill},stroke:#888,color:#111")),
    );
    lines
}

fn dot(nodes: &[Node]) -> Vec<String> {
    let mut lines = vec![
        "digraph pipeline {".to_owned(),
        "  node [shape=box style=\"rounded,filled\" fontname=sans]".to_owned(),
    ];
    lines.extend(nodes.iter().enumerate().map(|(index, node)| {
        let fill = FILLS
            .iter()
            .find(|(state, _)| *state == node.state.word())
            .map_or("white", |(_, fill)| fill);
        format!("  n{index} [label=\"{}\" fillcolor=\"{fill}\"]", label(node, "\\n"))
    }));
    lines.extend(edges(nodes, "->"));
    lines.push("}".to_owned());
    lines
}
