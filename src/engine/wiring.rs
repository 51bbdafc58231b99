//! Checks each stage against its operator, and each input against the output that feeds it.

use std::collections::BTreeMap;

use indexmap::IndexSet;
use serde_json::Value;

use super::workflow::InputEdge;
use super::{
    Arity, ArtifactKind, InputPort, Operator, OperatorDefinition, OutputPort, ParamChecker,
};
use crate::pipeline::diagnostic::Diagnostic;
use crate::pipeline::graph::Graph;
use crate::pipeline::{Link, Pipeline, Stage};
use crate::store::Hash;
use crate::text::{quoted, suggest, with_article};

/// A key's first characters must be this many to stand for it.
const LEAST_OF_A_KEY: usize = 8;

/// Whether the sources of a stage, by its full name and its `location`, are known without looking for them.
pub type HasSources<'a> = &'a dyn Fn(&str, Hash) -> bool;

/// As much of a stage as could be understood.
pub struct Draft {
    pub definition: &'static OperatorDefinition,
    pub parsed: Option<(Box<dyn Operator>, Value)>,
    pub outputs: Option<Vec<OutputPort>>,
    pub inputs: BTreeMap<&'static str, Vec<InputEdge>>,
}

pub fn drafts(
    pipeline: &Pipeline,
    registry: &'static [OperatorDefinition],
    has_sources: HasSources,
    mistakes: &mut Vec<Diagnostic>,
) -> Vec<Option<Draft>> {
    let stages = &pipeline.stages;
    let mut drafts = Vec::from_iter(stages.iter().map(|(name, stage)| {
        Draft::new(
            pipeline,
            stage.as_ref()?,
            registry,
            |location| has_sources(name, location),
            mistakes,
        )
    }));
    let reads = stages.values().enumerate().flat_map(|(index, stage)| {
        let links = stage.iter().flat_map(|stage| stage.inputs.values().flatten());
        links.flat_map(|link| &link.arms).map(move |(input, _)| (index, *input))
    });
    // In this order, since an output may take its kind from an input.
    for index in Graph::new(stages.len(), reads).order(0..stages.len()) {
        let Some((stage, definition)) =
            stages[index].as_ref().zip(drafts[index].as_ref().map(|draft| draft.definition))
        else {
            continue;
        };
        let inputs = connect(pipeline, stage, definition, &drafts, mistakes);
        if let Some(draft) = &mut drafts[index] {
            draft.inputs = inputs;
            draft.settle_kinds(stage, mistakes);
        }
    }
    drafts
}

pub fn find_output<'a>(
    stage: &str,
    definition: &OperatorDefinition,
    outputs: &'a [OutputPort],
    name: Option<&str>,
) -> Result<&'a OutputPort, (String, String)> {
    let names = outputs.iter().map(|output| &output.name);
    let Some(name) = name.or(definition.spec.outputs.first().map(|main| &*main.name)) else {
        let all = quoted(names.map(|name| format!("{stage}.{name}")));
        return Err((format!("`{stage}` has no main output"), format!("name one of {all}")));
    };
    outputs
        .iter()
        .find(|output| output.name == name)
        .ok_or_else(|| (format!("`{stage}` has no output `{name}`"), suggest(name, names)))
}

impl Draft {
    fn new(
        pipeline: &Pipeline,
        stage: &Stage,
        registry: &'static [OperatorDefinition],
        has_sources: impl FnOnce(Hash) -> bool,
        mistakes: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let Some(definition) = registry.iter().find(|definition| definition.spec.name == stage.op)
        else {
            let hint = suggest(&stage.op, registry.iter().map(|definition| definition.spec.name));
            let message = format!("there is no operator `{}`", stage.op);
            mistakes.push(stage.place.join("op").mistake(message).hint(hint));
            return None;
        };
        let is_key = |pin: &String| {
            (LEAST_OF_A_KEY..=64).contains(&pin.len()) && pin.chars().all(|c| c.is_ascii_hexdigit())
        };
        if !stage.pin.iter().all(is_key) {
            let message =
                format!("`pin` must be a key, or its first {LEAST_OF_A_KEY} characters or more");
            mistakes.push(
                stage
                    .place
                    .join("pin")
                    .mistake(message)
                    .hint("`tunegraph runs NUMBER` lists a run's keys"),
            );
        }
        let parsed = definition.parse(stage.with.clone(), &stage.place.join("with"), mistakes);
        let operator = parsed.as_ref().map(|(operator, _)| operator);
        if let Some((operator, parameters)) = &parsed {
            let needs_files = !has_sources(definition.location(parameters));
            operator.check(&mut ParamChecker { pipeline, stage, mistakes, needs_files });
        }
        let fixed = Some(definition.spec.outputs.clone()).filter(|outputs| !outputs.is_empty());
        let outputs = operator.and_then(|operator| operator.outputs()).or(fixed);
        Some(Self { definition, outputs, parsed, inputs: BTreeMap::new() })
    }

    fn settle_kinds(&mut self, stage: &Stage, mistakes: &mut Vec<Diagnostic>) {
        let Some(output) =
            self.outputs.iter_mut().flatten().find(|output| output.kind == ArtifactKind::AS_GIVEN)
        else {
            return;
        };
        let input = self.definition.spec.inputs[0].name;
        let Some(first) = self.inputs[input].first() else {
            self.outputs = None;
            return;
        };
        output.kind = first.kind;
        mistakes.extend(self.inputs[input].iter().find(|wire| wire.kind != first.kind).map(
            |other| {
                let message = format!(
                    "`{}` is {}, but `{}` is {}",
                    first.title,
                    with_article(first.kind.0),
                    other.title,
                    with_article(other.kind.0)
                );
                stage
                    .place
                    .join("inputs")
                    .join(input)
                    .mistake(message)
                    .hint("list results of one kind")
            },
        ));
    }
}

fn connect(
    pipeline: &Pipeline,
    stage: &Stage,
    definition: &OperatorDefinition,
    drafts: &[Option<Draft>],
    mistakes: &mut Vec<Diagnostic>,
) -> BTreeMap<&'static str, Vec<InputEdge>> {
    let (op, ports, place) =
        (definition.spec.name, &definition.spec.inputs, stage.place.join("inputs"));
    let unknown: Vec<&String> =
        stage.inputs.keys().filter(|name| ports.iter().all(|port| port.name != *name)).collect();
    for name in &unknown {
        let hint = if ports.is_empty() {
            "it takes no inputs".to_owned()
        } else {
            suggest(name, ports.iter().map(|port| port.name))
        };
        mistakes
            .push(place.join(name).wrong_key(format!("`{op}` has no input `{name}`")).hint(hint));
    }
    let mut inputs = BTreeMap::new();
    for port in ports {
        let (name, kind) = (port.name, port.kind.0);
        let links = stage.inputs.get(name).map_or(&[][..], Vec::as_slice);
        if links.is_empty() && port.arity != Arity::Optional && unknown.is_empty() {
            let hint = format!(
                "under `inputs`, add `{name}:` with a stage that gives {}",
                with_article(kind)
            );
            mistakes.push(place.wrong_key(format!("`{op}` needs the input `{name}`")).hint(hint));
        } else if links.len() > 1 && port.arity != Arity::List {
            mistakes.push(
                place
                    .join(name)
                    .mistake(format!("`{name}` takes one {kind}, not a list"))
                    .hint("name one stage; `data.mix` joins tables"),
            );
        }
        let mut all = vec![];
        for (position, link) in links.iter().enumerate() {
            match wires(pipeline, (position, link), port, drafts) {
                Ok(wires) => all.extend(wires),
                Err((message, hint)) => mistakes.push(link.place.mistake(message).hint(hint)),
            }
        }
        inputs.insert(name, all);
    }
    inputs
}

/// One for each arm that `link` leads to, unless that has a mistake of its own.
fn wires(
    pipeline: &Pipeline,
    (position, link): (usize, &Link),
    port: &InputPort,
    drafts: &[Option<Draft>],
) -> Result<Vec<InputEdge>, (String, String)> {
    let understood = |step: usize| {
        let draft = drafts[step].as_ref()?;
        Some((pipeline.stages[step].as_ref()?, draft.definition, draft.outputs.as_ref()?))
    };
    let mut wires = vec![];
    for (step, gathered) in link.arms.iter().cloned() {
        let Some((stage, definition, outputs)) = understood(step) else { continue };
        let output = find_output(&stage.name, definition, outputs, link.output.as_deref())?;
        let is_main = definition.spec.outputs.first().is_some_and(|main| main.name == output.name);
        let stem =
            if is_main { stage.name.clone() } else { format!("{}.{}", stage.name, output.name) };
        if !port.accepts(output.kind) {
            let givers = (0..drafts.len()).filter_map(understood);
            let givers = givers.filter(|(_, _, outputs)| {
                outputs.first().is_some_and(|main| port.accepts(main.kind))
            });
            let givers =
                IndexSet::<&String>::from_iter(givers.map(|(stage, ..)| &stage.name).take(1000));
            let wanted = with_article(&port.kinds());
            let hint = match givers.is_empty() {
                true => format!("add a stage that gives {wanted}"),
                false => format!("these give {wanted}: {}", quoted(givers.iter().take(8))),
            };
            return Err((
                format!(
                    "`{}` takes {wanted}, but `{stem}` is {}",
                    port.name,
                    with_article(output.kind.0)
                ),
                hint,
            ));
        }
        let (name, title) = (format!("{stem}{}", stage.arm), format!("{stem}{}", link.fixed));
        wires.push(InputEdge {
            stage: step,
            output: output.name.to_string(),
            kind: output.kind,
            name,
            title,
            position,
            gathered,
        });
    }
    Ok(wires)
}
