//! A pipeline with its operators looked up, its parameters parsed and its inputs connected.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::{Arity, Checker, Definition, Input, Kind, Operator, Output};
use crate::pipeline::mistake::{Mistake, Spot};
use crate::pipeline::overrides::Override;
use crate::pipeline::{Link, Pipeline, Stage};
use crate::text::{one, quoted, suggest};

pub struct Workflow {
    pub pipeline: Pipeline,
    /// In the order of the file.
    pub steps: Vec<Step>,
}

pub struct Step {
    pub name: String,
    pub stage: Stage,
    pub definition: &'static Definition,
    pub operator: Box<dyn Operator>,
    pub parameters: Value,
    pub outputs: Vec<Output>,
    pub inputs: BTreeMap<&'static str, Vec<Wire>>,
}

/// One output of an earlier step.
pub struct Wire {
    pub step: usize,
    pub output: String,
    pub kind: Kind,
    /// `STAGE` for a main output, and otherwise `STAGE.OUTPUT`.
    pub name: String,
}

impl Step {
    pub fn wires(&self) -> impl Iterator<Item = &Wire> {
        self.inputs.values().flatten()
    }

    /// The output called `name`, or the main one. An error is a message and a hint.
    pub fn output(&self, name: Option<&str>) -> Result<&Output, (String, String)> {
        find_output(&self.name, self.definition, &self.outputs, name)
    }
}

fn find_output<'a>(
    stage: &str,
    definition: &Definition,
    outputs: &'a [Output],
    name: Option<&str>,
) -> Result<&'a Output, (String, String)> {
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

/// As much of a stage as could be understood.
struct Draft {
    definition: &'static Definition,
    parsed: Option<(Box<dyn Operator>, Value)>,
    outputs: Option<Vec<Output>>,
}

impl Workflow {
    pub fn new(
        path: &Path,
        text: &str,
        overrides: &[Override],
        registry: &'static [Definition],
    ) -> Result<Self, Vec<Mistake>> {
        let mut mistakes = vec![];
        let Some(mut pipeline) = Pipeline::parse(path, text, overrides, &mut mistakes) else {
            return Err(mistakes);
        };
        let stages = pipeline.stages.values();
        let drafts: Vec<_> = stages
            .clone()
            .map(|stage| Draft::new(&pipeline, stage.as_ref()?, registry, &mut mistakes))
            .collect();
        let connected = stages.zip(&drafts).map(|(stage, draft)| {
            Some(connect(
                &pipeline,
                stage.as_ref()?,
                draft.as_ref()?.definition,
                &drafts,
                &mut mistakes,
            ))
        });
        let inputs: Vec<_> = connected.collect();
        for mistake in &mut mistakes {
            if let Some(argument) = pipeline.blame(&mistake.spot) {
                mistake.spot = Spot::Argument(argument.to_owned());
            }
        }

        let steps = pipeline.stages.iter_mut().zip(drafts).zip(inputs).map(
            |(((name, stage), draft), inputs)| {
                let Draft { definition, parsed, outputs } = draft?;
                let (operator, parameters) = parsed?;
                Some(Step {
                    name: name.clone(),
                    stage: stage.take()?,
                    definition,
                    operator,
                    parameters,
                    outputs: outputs?,
                    inputs: inputs?,
                })
            },
        );
        match steps.collect::<Option<Vec<Step>>>() {
            Some(steps) if mistakes.is_empty() => Ok(Self { pipeline, steps }),
            _ => Err(mistakes),
        }
    }

    pub fn find(&self, name: &str) -> Result<usize, String> {
        let stages = &self.pipeline.stages;
        stages.get_index_of(name).ok_or_else(|| {
            format!(
                "{} has no stage `{name}`; {}",
                self.pipeline.path.display(),
                suggest(name, stages.keys())
            )
        })
    }
}

impl Draft {
    fn new(
        pipeline: &Pipeline,
        stage: &Stage,
        registry: &'static [Definition],
        mistakes: &mut Vec<Mistake>,
    ) -> Option<Self> {
        let Some(definition) = registry.iter().find(|definition| definition.spec.name == stage.op)
        else {
            let hint = suggest(&stage.op, registry.iter().map(|definition| definition.spec.name));
            mistakes.push(
                stage
                    .place
                    .join("op")
                    .mistake(format!("there is no operator `{}`", stage.op))
                    .hint(hint),
            );
            return None;
        };
        let parsed = definition.parse(stage.with.clone(), &stage.place.join("with"), mistakes);
        let operator = parsed.as_ref().map(|(operator, _)| operator);
        if let Some(operator) = operator {
            operator.check(&mut Checker { pipeline, stage, mistakes });
        }
        let fixed = Some(definition.spec.outputs.clone()).filter(|outputs| !outputs.is_empty());
        Some(Self {
            definition,
            outputs: operator.and_then(|operator| operator.outputs()).or(fixed),
            parsed,
        })
    }
}

fn connect(
    pipeline: &Pipeline,
    stage: &Stage,
    definition: &Definition,
    drafts: &[Option<Draft>],
    mistakes: &mut Vec<Mistake>,
) -> BTreeMap<&'static str, Vec<Wire>> {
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
            let hint =
                format!("under `inputs`, add `{name}:` with a stage that gives {}", one(kind));
            mistakes.push(place.wrong_key(format!("`{op}` needs the input `{name}`")).hint(hint));
        } else if links.len() > 1 && port.arity != Arity::List {
            mistakes.push(
                place
                    .join(name)
                    .mistake(format!("`{name}` takes one {kind}, not a list"))
                    .hint("name one stage; `data.mix` joins tables"),
            );
        }
        let wires = links.iter().filter_map(|link| {
            wire(pipeline, link, port, drafts)?.map_err(|mistake| mistakes.push(mistake)).ok()
        });
        inputs.insert(name, wires.collect());
    }
    inputs
}

/// `None` if the stage at the other end has a mistake of its own.
fn wire(
    pipeline: &Pipeline,
    link: &Link,
    port: &Input,
    drafts: &[Option<Draft>],
) -> Option<Result<Wire, Mistake>> {
    let step = link.stage?;
    let (stage, draft) = (&pipeline.stages.keys()[step], drafts[step].as_ref()?);
    let outputs = draft.outputs.as_ref()?;
    let found =
        find_output(stage, draft.definition, outputs, link.output.as_deref()).and_then(|output| {
            let is_main =
                draft.definition.spec.outputs.first().is_some_and(|main| main.name == output.name);
            let name = if is_main { stage.clone() } else { format!("{stage}.{}", output.name) };
            if port.accepts(output.kind) {
                return Ok(Wire { step, output: output.name.to_string(), kind: output.kind, name });
            }
            let givers = pipeline.stages.keys().zip(drafts).filter(|(_, draft)| {
                draft
                    .as_ref()
                    .and_then(|draft| draft.outputs.as_ref()?.first())
                    .is_some_and(|main| port.accepts(main.kind))
            });
            let givers = quoted(givers.map(|(name, _)| name).take(8));
            let hint = if givers.is_empty() {
                format!("add a stage that gives {}", one(&port.kinds()))
            } else {
                format!("these give {}: {givers}", one(&port.kinds()))
            };
            Err((
                format!(
                    "`{}` takes {}, but `{name}` is {}",
                    port.name,
                    one(&port.kinds()),
                    one(output.kind.0)
                ),
                hint,
            ))
        });
    Some(found.map_err(|(message, hint)| link.place.mistake(message).hint(hint)))
}
