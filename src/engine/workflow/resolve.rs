//! Checks each stage against its operator, and each input against the output that feeds it.
//!
//! Checking continues after an error, so that the user sees all errors at once. Whatever depends
//! on a broken stage is passed over in silence.

use indexmap::IndexSet;

use super::stage::{ReferenceError, ResolvedStage, find_output};
use crate::engine::operator::{
    ArtifactKind, InputArity, InputEdge, InputEdges, InputPort, OutputPort, ParamChecker,
    ParsedOperator, RegisteredOperator,
};
use crate::pipeline::diagnostic::Diagnostic;
use crate::pipeline::graph::DependencyGraph;
use crate::pipeline::{Pipeline, ResolvedInputRef, Stage};
use crate::store::{Hash, MIN_PIN_DIGITS};
use crate::text::{quoted, suggest, with_article};

const KEY_DIGITS: usize = 64;
/// A hint suggests at most this many stages, out of the first `MAX_SCANNED_STAGES` that would fit.
const MAX_SUGGESTED_STAGES: usize = 8;
const MAX_SCANNED_STAGES: usize = 1000;

/// Says whether a stage's sources are known without looking for them on this machine. It is given
/// the stage's full name and its `RegisteredOperator::location_hash`.
pub type HasKnownSources<'a> = &'a dyn Fn(&str, Hash) -> bool;

/// As much of a stage as could be resolved. A field is `None` after an error in it.
pub struct StageDraft {
    definition: &'static RegisteredOperator,
    parsed: Option<ParsedOperator>,
    outputs: Option<Vec<OutputPort>>,
    inputs: InputEdges,
    pub warnings: Vec<Diagnostic>,
}

/// Returns a draft for each stage of the pipeline, or `None` where not even the operator is known.
pub fn resolve_stages(
    pipeline: &Pipeline,
    registry: &'static [RegisteredOperator],
    has_known_sources: HasKnownSources,
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<Option<StageDraft>> {
    let mut drafts = vec![];
    for (name, stage) in &pipeline.stages {
        let has_known_sources = |location| has_known_sources(name, location);
        drafts.push(stage.as_ref().and_then(|stage| {
            StageDraft::new(pipeline, stage, registry, has_known_sources, diagnostics)
        }));
    }
    // An output may take its kind from an input, so a stage is connected after those that it reads.
    for index in topological_order(pipeline) {
        let (Some(stage), Some(draft)) = (&pipeline.stages[index], &drafts[index]) else {
            continue;
        };
        let connector = InputConnector { pipeline, drafts: &drafts };
        let inputs = connector.connect(stage, draft.definition, diagnostics);
        if let Some(draft) = &mut drafts[index] {
            draft.inputs = inputs;
            draft.infer_forwarded_kind(stage, diagnostics);
        }
    }
    drafts
}

fn topological_order(pipeline: &Pipeline) -> Vec<usize> {
    let mut dependencies = vec![];
    for (index, stage) in pipeline.stages.values().enumerate() {
        let Some(stage) = stage else { continue };
        for link in stage.inputs.values().flatten() {
            dependencies.extend(link.producers.iter().map(|(input, _)| (index, *input)));
        }
    }
    let count = pipeline.stages.len();
    DependencyGraph::new(count, dependencies).topological_order(0..count)
}

impl StageDraft {
    /// Looks up the stage's operator, and parses and checks its parameters. It connects no inputs.
    fn new(
        pipeline: &Pipeline,
        stage: &Stage,
        registry: &'static [RegisteredOperator],
        has_known_sources: impl FnOnce(Hash) -> bool,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let Some(definition) = registry.iter().find(|definition| definition.spec.name == stage.op)
        else {
            let message = format!("there is no operator `{}`", stage.op);
            let hint = suggest(&stage.op, registry.iter().map(|definition| definition.spec.name));
            diagnostics.push(stage.yaml_path.join("op").value_error(message).hint(hint));
            return None;
        };
        check_pin(stage, diagnostics);

        let parsed =
            definition.parse(stage.with.clone(), &stage.yaml_path.join("with"), diagnostics);
        let mut outputs = None;
        let mut warnings = vec![];
        if let Some(ParsedOperator { operator, parameters }) = &parsed {
            let needs_files =
                !has_known_sources(definition.location_hash(parameters, &operator.commands()));
            operator.check(&mut ParamChecker {
                pipeline,
                declaration: stage,
                parameters,
                schema: definition.schema(),
                diagnostics,
                warnings: &mut warnings,
                needs_files,
            });
            outputs = operator.outputs();
        }
        if outputs.is_none() && !definition.spec.outputs.is_empty() {
            outputs = Some(definition.spec.outputs.clone());
        }
        Some(Self { definition, parsed, outputs, inputs: InputEdges::new(), warnings })
    }

    /// Gives an output that forwards the first input the kind of that input. All the edges of that
    /// input must then carry the same kind.
    fn infer_forwarded_kind(&mut self, stage: &Stage, diagnostics: &mut Vec<Diagnostic>) {
        let mut outputs = self.outputs.iter_mut().flatten();
        let Some(output) = outputs.find(|output| output.kind == ArtifactKind::AS_GIVEN) else {
            return;
        };
        let input = self.definition.spec.inputs[0].name;
        let edges = &self.inputs[input];
        let Some(first) = edges.first() else {
            self.outputs = None;
            return;
        };
        output.kind = first.kind;
        if let Some(other) = edges.iter().find(|edge| edge.kind != first.kind) {
            let message = format!(
                "`{}` is {}, but `{}` is {}",
                first.title,
                with_article(first.kind.0),
                other.title,
                with_article(other.kind.0)
            );
            let yaml_path = stage.yaml_path.join("inputs").join(input);
            diagnostics.push(yaml_path.value_error(message).hint("list results of one kind"));
        }
    }

    /// Returns the resolved stage, unless a part of the draft is missing.
    pub fn finish(self, name: String, declaration: Stage) -> Option<ResolvedStage> {
        let ParsedOperator { operator, parameters } = self.parsed?;
        Some(ResolvedStage {
            name,
            declaration,
            definition: self.definition,
            operator,
            parameters,
            outputs: self.outputs?,
            inputs: self.inputs,
        })
    }
}

fn check_pin(stage: &Stage, diagnostics: &mut Vec<Diagnostic>) {
    let Some(pin) = &stage.pin else { return };
    let is_key_prefix = (MIN_PIN_DIGITS..=KEY_DIGITS).contains(&pin.len())
        && pin.chars().all(|c| c.is_ascii_hexdigit());
    if !is_key_prefix {
        let message =
            format!("`pin` must be a key, or its first {MIN_PIN_DIGITS} characters or more");
        let hint = "`tunegraph runs NUMBER` lists a run's keys";
        diagnostics.push(stage.yaml_path.join("pin").value_error(message).hint(hint));
    }
}

/// Turns the references under a stage's `inputs` into edges from the drafts of other stages.
struct InputConnector<'a> {
    pipeline: &'a Pipeline,
    drafts: &'a [Option<StageDraft>],
}

/// A stage whose outputs are known, so that other stages can be connected to it.
struct UpstreamStage<'a> {
    declaration: &'a Stage,
    definition: &'a RegisteredOperator,
    outputs: &'a [OutputPort],
}

impl InputConnector<'_> {
    /// Returns the edges for each input that the operator declares.
    fn connect(
        &self,
        stage: &Stage,
        definition: &RegisteredOperator,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> InputEdges {
        let op = definition.spec.name;
        let inputs_path = stage.yaml_path.join("inputs");
        // An unknown input is probably a required one misspelt, which is not reported a second time.
        let has_unknown_input = report_unknown_inputs(stage, definition, diagnostics);
        let mut inputs = InputEdges::new();
        for port in &definition.spec.inputs {
            let name = port.name;
            let kind = port.kind.0;
            let links = stage.inputs.get(name).map_or(&[][..], Vec::as_slice);
            if links.is_empty() && port.arity != InputArity::Optional && !has_unknown_input {
                let message = format!("`{op}` needs the input `{name}`");
                let wanted = with_article(kind);
                let hint =
                    format!("under `inputs`, add `{name}:` with a stage that gives {wanted}");
                diagnostics.push(inputs_path.key_error(message).hint(hint));
            } else if links.len() > 1 && port.arity != InputArity::List {
                let message = format!("`{name}` takes one {kind}, not a list");
                let hint = "name one stage; `data.mix` joins tables";
                diagnostics.push(inputs_path.join(name).value_error(message).hint(hint));
            }
            let mut edges = vec![];
            for (position, link) in links.iter().enumerate() {
                match self.edges_of_link(port, position, link) {
                    Ok(link_edges) => edges.extend(link_edges),
                    Err(error) => {
                        diagnostics.push(link.yaml_path.value_error(error.message).hint(error.hint))
                    }
                }
            }
            inputs.insert(name, edges);
        }
        inputs
    }

    /// Returns one edge for each matrix arm that `link` leads to, except for arms that are broken themselves.
    fn edges_of_link(
        &self,
        port: &InputPort,
        position: usize,
        link: &ResolvedInputRef,
    ) -> Result<Vec<InputEdge>, ReferenceError> {
        let mut edges = vec![];
        for (index, gathered) in link.producers.iter().cloned() {
            let Some(UpstreamStage { declaration, definition, outputs }) = self.upstream(index)
            else {
                continue;
            };
            let stage_name = &declaration.name;
            let output = find_output(stage_name, definition, outputs, link.output.as_deref())?;
            let is_main =
                definition.spec.outputs.first().is_some_and(|main| main.name == output.name);
            let reference =
                if is_main { stage_name.clone() } else { format!("{stage_name}.{}", output.name) };
            if !port.accepts(output.kind) {
                return Err(self.wrong_kind_error(port, &reference, output.kind));
            }
            edges.push(InputEdge {
                stage: index,
                output: output.name.to_string(),
                kind: output.kind,
                name: format!("{reference}{}", declaration.arm),
                title: format!("{reference}{}", link.fixed),
                position,
                gathered,
            });
        }
        Ok(edges)
    }

    /// Explains that `port` does not accept `reference`, and suggests the stages that it would accept.
    fn wrong_kind_error(
        &self,
        port: &InputPort,
        reference: &str,
        kind: ArtifactKind,
    ) -> ReferenceError {
        let candidates: IndexSet<&String> = (0..self.drafts.len())
            .filter_map(|index| self.upstream(index))
            .filter(|stage| stage.outputs.first().is_some_and(|main| port.accepts(main.kind)))
            .map(|stage| &stage.declaration.name)
            .take(MAX_SCANNED_STAGES)
            .collect();
        let wanted = with_article(&port.describe_kinds());
        let given = with_article(kind.0);
        let hint = if candidates.is_empty() {
            format!("add a stage that gives {wanted}")
        } else {
            format!("these give {wanted}: {}", quoted(candidates.iter().take(MAX_SUGGESTED_STAGES)))
        };
        let message = format!("`{}` takes {wanted}, but `{reference}` is {given}", port.name);
        ReferenceError { message, hint }
    }

    fn upstream(&self, index: usize) -> Option<UpstreamStage<'_>> {
        let draft = self.drafts[index].as_ref()?;
        Some(UpstreamStage {
            declaration: self.pipeline.stages[index].as_ref()?,
            definition: draft.definition,
            outputs: draft.outputs.as_ref()?,
        })
    }
}

/// Reports each input of `stage` that its operator does not declare. Returns whether there was any.
fn report_unknown_inputs(
    stage: &Stage,
    definition: &RegisteredOperator,
    diagnostics: &mut Vec<Diagnostic>,
) -> bool {
    let ports = &definition.spec.inputs;
    let unknown: Vec<&String> =
        stage.inputs.keys().filter(|name| ports.iter().all(|port| port.name != *name)).collect();
    for name in &unknown {
        let message = format!("`{}` has no input `{name}`", definition.spec.name);
        let hint = if ports.is_empty() {
            "it takes no inputs".to_owned()
        } else {
            suggest(name, ports.iter().map(|port| port.name))
        };
        diagnostics.push(stage.yaml_path.join("inputs").join(name).key_error(message).hint(hint));
    }
    !unknown.is_empty()
}
