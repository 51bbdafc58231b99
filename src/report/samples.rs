//! Some of what the models wrote.

use anyhow::Result;
use serde::Serialize;

use super::format;
use super::outline::Node;
use super::results::Results;
use crate::table::{Row, cell};
use crate::text::shorten;

const ROWS: usize = 6;
const MOST_CHARACTERS: usize = 4000;
/// The operators whose tables hold a model's text, each with that table's name.
const WRITERS: [(&str, &str); 8] = [
    ("eval.strategies", "data"),
    ("eval.grade", "data"),
    ("model.generate", "data"),
    ("qa.confidence", "data"),
    ("distill.comments", "data"),
    ("train.rloo", "rollouts"),
    ("train.grpo", "rollouts"),
    ("train.ppo", "rollouts"),
];
const ASKED: [&str; 3] = ["question", "prompt", "messages"];
const TEXTS: [&str; 4] = ["completion", "answer", "trace", "comment"];
const FACTS: [&str; 8] =
    ["step", "strategy", "type", "correct", "score", "reward", "confidence", "tokens"];

#[derive(Serialize)]
pub struct Samples {
    stage: String,
    total: usize,
    is_graded: bool,
    rows: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    texts: Vec<(&'static str, String)>,
    facts: Vec<(&'static str, String)>,
}

/// Of each stage's first arm, evenly spaced, so that none is picked for its looks.
pub fn all(all: &[Results], nodes: &[Node]) -> Result<Vec<Samples>> {
    let graders =
        nodes.iter().filter(|node| node.state.op == "eval.grade" && node.state.record.is_some());
    let graded =
        Vec::from_iter(graders.flat_map(|node| &node.inputs).map(|&input| nodes[input].name));
    let mut found = vec![];
    for results in all
        .iter()
        .filter(|results| results.op != "model.generate" || !graded.contains(&results.name))
    {
        let Some((_, output)) = WRITERS.iter().find(|(op, _)| *op == results.op) else { continue };
        let Some((step, table)) = results.tables(output)?.into_iter().next() else { continue };
        let rows = Vec::from_iter(table.spread(ROWS)?.iter().map(sample));
        found.extend((!rows.is_empty()).then_some(Samples {
            stage: step.name.clone(),
            total: table.count()?,
            is_graded: results.op.starts_with("eval."),
            rows,
        }));
    }
    Ok(found)
}

fn sample(row: &Row) -> Sample {
    let shown = |column: &'static str| {
        let value = cell::optional(row, column)?;
        let text = value
            .as_f64()
            .map_or_else(|| shorten(cell::display(value).trim(), MOST_CHARACTERS), format::number);
        Some((column, text)).filter(|(_, text)| !text.is_empty() || column == "completion")
    };
    Sample {
        texts: ASKED
            .into_iter()
            .find_map(shown)
            .into_iter()
            .chain(TEXTS.into_iter().filter_map(shown))
            .collect(),
        facts: FACTS.into_iter().filter_map(shown).collect(),
    }
}
