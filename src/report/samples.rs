//! Picks a few rows of what each model wrote, for the report's "Samples" section.

use anyhow::Result;
use serde::Serialize;

use super::format;
use super::results::{ArmTable, StageResults};
use super::stage_graph::StageNode;
use crate::table::{Row, cell};
use crate::text::shorten;

const ROWS_PER_STAGE: usize = 6;
const MAX_FIELD_CHARS: usize = 4000;
/// The operators that output a model's text, each with the name of the table that holds it.
const TEXT_OUTPUTS: [(&str, &str); 8] = [
    ("eval.strategies", "data"),
    ("eval.grade", "data"),
    ("model.generate", "data"),
    ("qa.confidence", "data"),
    ("distill.comments", "data"),
    ("train.rloo", "rollouts"),
    ("train.grpo", "rollouts"),
    ("train.ppo", "rollouts"),
];
/// The first of these columns that a row has is shown as its prompt.
const PROMPT_COLUMNS: [&str; 3] = ["question", "prompt", "messages"];
/// These columns are shown as blocks of text below the prompt.
const TEXT_COLUMNS: [&str; 4] = ["completion", "answer", "trace", "comment"];
/// These columns are shown together on one line.
const SHORT_COLUMNS: [&str; 8] =
    ["step", "strategy", "type", "correct", "score", "reward", "confidence", "tokens"];

/// The rows that are shown for one stage. There is at least one.
#[derive(Serialize)]
pub struct StageSamples {
    stage: String,
    total_rows: usize,
    /// Whether the stage is an evaluation. The page starts with the last such stage unfolded.
    is_graded: bool,
    rows: Vec<SampleRow>,
}

/// The cells of one row that are worth showing, each as its column's name and its text.
#[derive(Serialize)]
struct SampleRow {
    text_fields: Vec<(&'static str, String)>,
    short_fields: Vec<(&'static str, String)>,
}

/// Returns rows from the first arm of each stage. They are evenly spaced, so that none is
/// cherry-picked.
pub fn collect_samples(stages: &[StageResults], nodes: &[StageNode]) -> Result<Vec<StageSamples>> {
    let graded_stages: Vec<&str> = nodes
        .iter()
        .filter(|node| node.outcome.op == "eval.grade" && node.outcome.record.is_some())
        .flat_map(|grader| &grader.inputs)
        .map(|&input| nodes[input].name)
        .collect();
    let mut samples = vec![];
    for results in stages {
        // The grading stage shows the same generations, with their scores.
        if results.op == "model.generate" && graded_stages.contains(&results.name) {
            continue;
        }
        let Some((_, output)) = TEXT_OUTPUTS.iter().find(|(op, _)| *op == results.op) else {
            continue;
        };
        let Some(ArmTable { stage, table }) = results.tables(output)?.into_iter().next() else {
            continue;
        };
        let rows: Vec<SampleRow> =
            table.evenly_spaced_rows(ROWS_PER_STAGE)?.iter().map(SampleRow::new).collect();
        if !rows.is_empty() {
            samples.push(StageSamples {
                stage: stage.name.clone(),
                total_rows: table.count()?,
                is_graded: results.op.starts_with("eval."),
                rows,
            });
        }
    }
    Ok(samples)
}

impl SampleRow {
    fn new(row: &Row) -> Self {
        let field = |column: &'static str| Some((column, cell_text(row, column)?));
        let prompt = PROMPT_COLUMNS.into_iter().find_map(field);
        let texts = TEXT_COLUMNS.into_iter().filter_map(field);
        Self {
            text_fields: prompt.into_iter().chain(texts).collect(),
            short_fields: SHORT_COLUMNS.into_iter().filter_map(field).collect(),
        }
    }
}

/// Returns a cell as text, unless it is missing or empty. An empty completion is kept, because it
/// shows that the model wrote nothing.
fn cell_text(row: &Row, column: &str) -> Option<String> {
    let value = cell::optional(row, column)?;
    let text = match value.as_f64() {
        Some(number) => format::number(number),
        None => shorten(cell::display(value).trim(), MAX_FIELD_CHARS),
    };
    (!text.is_empty() || column == "completion").then_some(text)
}
