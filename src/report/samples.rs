//! Picks a few rows of what each model wrote, for the report's "Samples" section.

use anyhow::Result;

use super::results::StageResults;
use super::row_card::{CardGroup, CardLayout};
use super::stage_graph::StageNode;

const ROWS_PER_STAGE: usize = 6;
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

/// Returns rows from the first arm of each stage. They are evenly spaced, so that none is
/// cherry-picked.
pub fn collect_samples(stages: &[StageResults], nodes: &[StageNode]) -> Result<Vec<CardGroup>> {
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
        let Some(arm) = results.tables(output)?.into_iter().next() else {
            continue;
        };
        let layout = CardLayout::new(results.op, &arm);
        let rows = arm.table.evenly_spaced_rows(ROWS_PER_STAGE)?;
        if !rows.is_empty() {
            samples.push(CardGroup {
                stage: arm.stage.name.clone(),
                summary: format!("{} of {} rows, evenly spaced", rows.len(), arm.table.count()?),
                is_graded: results.op.starts_with("eval."),
                cards: rows.iter().map(|row| layout.card(row)).collect(),
            });
        }
    }
    Ok(samples)
}
