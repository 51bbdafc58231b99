//! A pipeline with its operators looked up, its parameters parsed and its inputs connected.

use std::collections::BTreeMap;
use std::sync::Arc;

use indexmap::IndexSet;
use serde_json::Value;

use super::lock::Locked;
use super::wiring::{self, Draft, HasSources};
use super::{ArtifactKind, Operator, OperatorDefinition, OutputPort};
use crate::pipeline::diagnostic::{Diagnostic, Span};
use crate::pipeline::graph::Graph;
use crate::pipeline::layers::Layers;
use crate::pipeline::overrides::Override;
use crate::pipeline::reference::{Arm, Reference, spells};
use crate::pipeline::{Pipeline, Stage};
use crate::text::{quoted, suggest};

/// Finding whether a `--set` is to blame takes a pass over the stages.
const MOST_BLAMED: usize = 100;

pub struct Workflow {
    pub pipeline: Pipeline,
    /// In the order of the file.
    pub stages: Vec<ResolvedStage>,
    /// What each step needs before it can run.
    pub graph: Graph,
    pub locked: Option<Locked>,
}

pub struct ResolvedStage {
    /// In full, as in `sft@lr=0.001`.
    pub name: String,
    pub stage: Stage,
    pub definition: &'static OperatorDefinition,
    pub operator: Box<dyn Operator>,
    pub parameters: Value,
    pub outputs: Vec<OutputPort>,
    pub inputs: BTreeMap<&'static str, Vec<InputEdge>>,
}

/// One output of an earlier step.
pub struct InputEdge {
    pub stage: usize,
    pub output: String,
    pub kind: ArtifactKind,
    /// `STAGE` for a main output and otherwise `STAGE.OUTPUT`, with the whole arm after it.
    pub name: String,
    /// The same, with only the axes that the file gives values for.
    pub title: String,
    /// Which item of the input's list it is from.
    pub position: usize,
    /// Its values on the axes that are gathered.
    pub gathered: Arm,
}

impl ResolvedStage {
    pub fn wires(&self) -> impl Iterator<Item = &InputEdge> {
        self.inputs.values().flatten()
    }

    /// The output called `name`, or the main one. An error is a message and a hint.
    pub fn output(&self, name: Option<&str>) -> Result<&OutputPort, (String, String)> {
        wiring::find_output(&self.stage.name, self.definition, &self.outputs, name)
    }
}

impl Workflow {
    pub fn new(
        layers: Arc<Layers>,
        overrides: &[Override],
        registry: &'static [OperatorDefinition],
        has_sources: HasSources,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut mistakes = vec![];
        let gathers = |op: &str| registry.iter().any(|one| one.spec.gathers && one.spec.name == op);
        let Some(mut pipeline) = Pipeline::parse(layers, overrides, gathers, &mut mistakes) else {
            return Err(mistakes);
        };
        let drafts = wiring::drafts(&pipeline, registry, has_sources, &mut mistakes);
        // The arms of a stage repeat its mistakes.
        let mut mistakes = Vec::from_iter(IndexSet::<Diagnostic>::from_iter(mistakes));
        for mistake in mistakes.iter_mut().take(MOST_BLAMED) {
            if let Some(argument) = pipeline.blame(&mistake.span) {
                mistake.span = Span::Argument(argument.to_owned());
            }
        }

        let steps = pipeline.stages.iter_mut().zip(drafts).map(|((name, stage), draft)| {
            let Draft { definition, parsed, outputs, inputs } = draft?;
            let ((operator, parameters), name) = (parsed?, name.clone());
            let (stage, outputs) = (stage.take()?, outputs?);
            Some(ResolvedStage { name, stage, definition, operator, parameters, outputs, inputs })
        });
        match steps.collect::<Option<Vec<ResolvedStage>>>() {
            Some(steps) if mistakes.is_empty() => {
                Ok(Self { pipeline, graph: needs(&steps), stages: steps, locked: None })
            }
            _ => Err(mistakes),
        }
    }

    /// The step of this full name.
    pub fn stage_named(&self, name: &str) -> Option<&ResolvedStage> {
        self.stages.get(self.pipeline.stages.get_index_of(name)?)
    }

    /// The steps whose stage matches a name or a glob, and that have the values that `wanted` fixes.
    pub fn select(&self, wanted: &Reference) -> Result<Vec<usize>, String> {
        let pattern =
            if wanted.stage.is_empty() && !wanted.fixed.is_empty() { "*" } else { wanted.stage };
        let glob = glob::Pattern::new(pattern)
            .map_err(|error| format!("`{pattern}` is not a glob: {error}"))?;
        let stage = |index: &usize| &self.stages[*index].stage;
        let mut found =
            Vec::from_iter((0..self.stages.len()).filter(|index| glob.matches(&stage(index).name)));
        if found.is_empty() {
            let known =
                IndexSet::<&String>::from_iter(self.stages.iter().map(|step| &step.stage.name));
            let path = self.pipeline.path().display();
            return Err(format!("{path} has no stage `{pattern}`; {}", suggest(pattern, known)));
        }
        for &(axis, typed) in &wanted.fixed {
            let arms = Vec::from_iter(found.iter().map(|index| &stage(index).arm));
            found.retain(|index| {
                stage(index).arm.get(axis).is_some_and(|own| spells(typed, &own.label))
            });
            if found.is_empty() {
                let labels = IndexSet::<&String>::from_iter(
                    arms.iter().filter_map(|arm| Some(&arm.get(axis)?.label)),
                );
                let axes = IndexSet::<&String>::from_iter(
                    arms.iter().flat_map(|arm| &arm.0).map(|own| &own.axis),
                );
                let misplaced = typed.rsplit_once('.').filter(|(value, output)| {
                    output.starts_with(char::is_alphabetic)
                        && labels.iter().any(|label| spells(value, label))
                });
                return Err(match misplaced {
                    Some((value, output)) => format!(
                        "`{pattern}` has no arm with `{axis}={typed}`; an output goes before the arm, as in `{pattern}.{output}@{axis}={value}`"
                    ),
                    None if labels.is_empty() => {
                        format!("`{pattern}` has no axis `{axis}`; {}", suggest(axis, axes))
                    }
                    None => format!(
                        "`{pattern}` has no arm with `{axis}={typed}`; choose from {}, or add --set {axis}={typed}",
                        quoted(labels.iter().take(24))
                    ),
                });
            }
        }
        Ok(found)
    }
}

/// A pinned step does without its inputs. It needs only the models that are loaded before it, since
/// its result may refer to their files.
fn needs(steps: &[ResolvedStage]) -> Graph {
    let edges = || {
        steps
            .iter()
            .enumerate()
            .flat_map(|(index, step)| step.wires().map(move |wire| (index, wire.stage)))
    };
    let whole = Graph::new(steps.len(), edges());
    let is_loader = |index: &usize| {
        steps[*index].inputs.is_empty()
            && steps[*index].outputs.iter().any(|output| output.kind != ArtifactKind::TABLE)
    };
    let pinned = (0..steps.len()).filter(|&index| steps[index].stage.pin.is_some());
    let loaders = pinned.flat_map(|index| {
        let before = whole.order([index]).into_iter().filter(move |&other| other != index);
        before.filter(is_loader).map(move |loader| (index, loader))
    });
    Graph::new(
        steps.len(),
        edges().filter(|&(index, _)| steps[index].stage.pin.is_none()).chain(loaders),
    )
}
