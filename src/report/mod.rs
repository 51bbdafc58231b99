//! Renders a pipeline's results as one HTML page.
//!
//! The page has no script and loads nothing, and the template escapes every value. `page.html`
//! reads the `Serialize` structs of this folder by field name, so a field must be renamed in both.

mod chart;
pub mod classification;
pub mod confusion;
mod diagram;
mod evaluation;
pub mod format;
mod grades;
mod results;
mod row_card;
mod samples;
mod scale;
mod section;
mod stage_details;
pub mod stage_graph;
mod strategies;
mod training;
mod worst_rows;

use anyhow::Result;
use minijinja::Environment;
use serde::Serialize;

use self::diagram::PipelineDiagram;
use self::results::StageResults;
use self::row_card::CardGroup;
use self::section::ReportSection;
use self::stage_details::StageDetails;
use crate::engine::{Engine, StageOutcome, Workflow};
use crate::text::quoted_few;

/// Every report has this text near its start.
const SIGNATURE: &str = r#"<meta name="generator" content="tunegraph"#;
/// A pipeline with more stages than this gets no diagram, because nobody could read it.
const MAX_DIAGRAM_NODES: usize = 300;

/// When and from what a report was made, as shown under its title.
#[derive(Serialize)]
pub struct Provenance {
    pub date: String,
    /// The git commit of the repository that holds the pipeline.
    pub commit: Option<String>,
    /// The `--set` values, with secrets removed.
    pub overrides: Vec<String>,
}

/// All the values that `page.html` reads.
#[derive(Serialize)]
struct PageContext<'a> {
    title: String,
    summary: String,
    version: &'static str,
    provenance: &'a Provenance,
    status_tally: String,
    /// The total time that the stored results took to compute.
    compute_time: String,
    /// The names of the stages that have no up-to-date result. It is empty if there are none.
    missing_stages: String,
    pinned_stages: String,
    sections: Vec<ReportSection>,
    worst_rows: Vec<CardGroup>,
    samples: Vec<CardGroup>,
    diagram: Option<PipelineDiagram>,
    stages: Vec<StageDetails<'a>>,
}

/// Returns whether these are the bytes of a report that tunegraph wrote.
pub fn is_report(page: &[u8]) -> bool {
    String::from_utf8_lossy(&page[..page.len().min(1000)]).contains(SIGNATURE)
}

/// Returns the report's HTML. `outcomes` must be a plan of every stage, and only the results that
/// are up to date in it are shown.
pub fn render_page(
    workflow: &Workflow,
    engine: &Engine,
    outcomes: &[StageOutcome],
    provenance: &Provenance,
) -> Result<String> {
    let split_arms = false;
    let nodes = stage_graph::build_nodes(workflow, outcomes, split_arms);
    let results = StageResults::from_nodes(engine, &nodes);
    let mut sections = vec![
        evaluation::comparison_section(&results)?,
        evaluation::selection_section(&results)?,
        strategies::strategy_section(&results)?,
        evaluation::threshold_section(&results)?,
        grades::grade_section(&results),
        classification::classification_section(&results)?,
        training::training_section(&results)?,
    ];
    sections.retain(|section| !section.items.is_empty());
    let records = outcomes.iter().filter_map(|outcome| outcome.record.as_ref());
    let seconds: f64 = records.map(|record| record.seconds).sum();
    let title = workflow.pipeline.path().file_stem().unwrap_or_default();
    let context = PageContext {
        title: title.to_string_lossy().into_owned(),
        summary: leading_comment(&workflow.pipeline.layers.top().text),
        version: env!("CARGO_PKG_VERSION"),
        provenance,
        status_tally: format::status_tally(outcomes),
        // An empty sum is -0.0, which would be printed with its sign.
        compute_time: format::duration(seconds.abs()),
        missing_stages: stage_names(outcomes, |outcome| outcome.record.is_none()),
        pinned_stages: stage_names(outcomes, |outcome| outcome.pinned),
        sections,
        worst_rows: worst_rows::collect_worst_rows(&results)?,
        samples: samples::collect_samples(&results, &nodes)?,
        diagram: (nodes.len() <= MAX_DIAGRAM_NODES).then(|| PipelineDiagram::new(&nodes)),
        stages: nodes.iter().map(StageDetails::new).collect(),
    };
    fill_template(&serde_json::to_value(context)?)
}

fn fill_template(context: &serde_json::Value) -> Result<String> {
    let mut templates = Environment::new();
    // minijinja escapes values because the template's name ends in `.html`.
    templates.add_template("page.html", include_str!("page.html"))?;
    templates.add_template("page.css", include_str!("page.css"))?;
    Ok(templates.get_template("page.html")?.render(minijinja::value::Serde(context))?)
}

/// Returns a short list of the names of the stages that satisfy `predicate`.
fn stage_names(outcomes: &[StageOutcome], predicate: fn(&StageOutcome) -> bool) -> String {
    let names = outcomes.iter().filter(|outcome| predicate(outcome)).map(|outcome| &outcome.name);
    quoted_few(names).replace('`', "")
}

/// Returns the comment that a pipeline file starts with, without the line meant for editors.
fn leading_comment(text: &str) -> String {
    let lines: Vec<&str> = text
        .lines()
        .map_while(|line| line.strip_prefix('#'))
        .map(str::trim)
        .filter(|line| !line.starts_with("yaml-language-server"))
        .collect();
    lines.join(" ")
}
