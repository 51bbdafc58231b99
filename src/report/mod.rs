//! A pipeline's results as one HTML page. It has no script and loads nothing, and the template escapes every value.

mod chart;
mod diagram;
mod evaluation;
pub mod format;
pub mod outline;
mod results;
mod samples;
mod scale;
mod training;

use anyhow::Result;
use indexmap::{IndexMap, IndexSet};
use minijinja::Environment;
use serde::Serialize;
use serde_json::{Value, json};

use self::diagram::Diagram;
use self::outline::Node;
use self::results::Results;
use crate::engine::{Engine, StageOutcome, Workflow};
use crate::table::cell;
use crate::text::quoted_few;

const SIGNATURE: &str = r#"<meta name="generator" content="tunegraph"#;
/// More boxes than this make a picture that nobody can read.
const MOST_DRAWN: usize = 300;

/// How the page came about.
#[derive(Serialize)]
pub struct Origin {
    pub date: String,
    pub commit: Option<String>,
    pub set: Vec<String>,
}

pub fn is_report(page: &[u8]) -> bool {
    String::from_utf8_lossy(&page[..page.len().min(1000)]).contains(SIGNATURE)
}

/// `outcomes` are a plan of every stage. Only results that are up to date are shown.
pub fn page(
    workflow: &Workflow,
    engine: &Engine,
    outcomes: &[StageOutcome],
    origin: &Origin,
) -> Result<String> {
    let nodes = outline::outline(workflow, outcomes, false);
    let results = Results::all(engine, &nodes);
    let sections = [
        evaluation::comparisons(&results)?,
        evaluation::selections(&results)?,
        evaluation::strategies(&results)?,
        evaluation::thresholds(&results)?,
        evaluation::grades(&results)?,
        training::curves(&results)?,
    ];
    let named = |wanted: fn(&StageOutcome) -> bool| {
        quoted_few(outcomes.iter().filter(|one| wanted(one)).map(|one| &one.name)).replace('`', "")
    };
    let seconds = outcomes.iter().filter_map(|outcome| Some(outcome.record.as_ref()?.seconds));
    let context = json!({
        "title": workflow.pipeline.path().file_stem().unwrap_or_default().to_string_lossy(),
        "summary": summary(&workflow.pipeline.layers.top().text),
        "version": env!("CARGO_PKG_VERSION"),
        "origin": origin,
        "tally": format::statuses(outcomes),
        "time": format::duration(seconds.sum::<f64>().abs()),
        "missing": named(|outcome| outcome.record.is_none()),
        "pinned": named(|outcome| outcome.pinned),
        "sections": Vec::from_iter(sections.into_iter().filter(|section| !section.items.is_empty())),
        "samples": samples::all(&results, &nodes)?,
        "diagram": (nodes.len() <= MOST_DRAWN).then(|| Diagram::new(&nodes)),
        "stages": Vec::from_iter(nodes.iter().map(stage)),
    });
    let mut templates = Environment::new();
    // The name's ending is what turns escaping on.
    templates.add_template("page.html", include_str!("page.html"))?;
    templates.add_template("page.css", include_str!("page.css"))?;
    Ok(templates.get_template("page.html")?.render(minijinja::value::Serde(&context))?)
}

/// The comment that a pipeline file starts with.
fn summary(text: &str) -> String {
    let comments = text.lines().map_while(|line| line.strip_prefix('#')).map(str::trim);
    Vec::from_iter(comments.filter(|line| !line.starts_with("yaml-language-server"))).join(" ")
}

fn stage(node: &Node) -> Value {
    let all = Vec::from_iter(node.arms.iter().map(|(step, _)| {
        let mut parameters = step.public_parameters();
        parameters["seed"] = json!(step.operator.uses_seed().then_some(step.stage.seed));
        parameters
    }));
    let mut parameters: IndexMap<String, IndexSet<String>> = IndexMap::new();
    for (name, value) in all.iter().flat_map(format::flatten) {
        if !value.is_null() && *value != json!([]) && *value != json!({}) {
            parameters.entry(name).or_default().insert(cell::display(value).into_owned());
        }
    }
    let outcomes = || node.arms.iter().map(|(_, outcome)| outcome);
    let seconds =
        Vec::from_iter(outcomes().filter_map(|outcome| Some(outcome.record.as_ref()?.seconds)));
    json!({
        "title": node.title(),
        "op": node.state.op,
        "state": node.state.word(),
        "detail": node.mixed.as_ref().or(node.state.record.is_none().then_some(&node.state.reason)),
        "time": (!seconds.is_empty()).then(|| format::duration(seconds.iter().sum())),
        "parameters": Vec::from_iter(parameters),
        "metrics": Vec::from_iter(format::metrics(&node.state.metrics).into_iter().filter(|_| node.arms.len() == 1)),
        "notes": IndexSet::<&String>::from_iter(outcomes().flat_map(|outcome| &outcome.notes)),
    })
}
