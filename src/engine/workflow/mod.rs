//! A workflow is a pipeline with its operators looked up, its parameters parsed and its inputs connected.

mod json_schema;
mod resolve;
mod select;
mod servers;
mod stage;

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use indexmap::IndexSet;

pub use self::json_schema::editor_schema;
use self::resolve::{HasKnownSources, resolve_stages};
pub use self::stage::ResolvedStage;
use super::lock::ActiveLock;
use super::operator::{ArtifactKind, InputEdge, InputRecords, RegisteredOperator};
use super::outcome::StageOutcome;
use crate::pipeline::Pipeline;
use crate::pipeline::diagnostic::{Diagnostic, Span};
use crate::pipeline::graph::DependencyGraph;
use crate::pipeline::layers::FileLayers;
use crate::pipeline::overrides::Override;
use crate::text::quoted_few;

/// Only this many diagnostics are traced back to a `--set`, since each takes a pass over the stages.
const MAX_BLAMED_DIAGNOSTICS: usize = 100;

/// A pipeline that has passed every check, and is ready to be planned or run.
pub struct Workflow {
    /// Only the names are left in `pipeline.stages`. Each `Stage` has moved into `stages`.
    pub pipeline: Pipeline,
    /// The stages, in the same order as in `pipeline`.
    pub stages: Vec<ResolvedStage>,
    /// Which stages must have a result before each stage can run.
    pub graph: DependencyGraph,
    /// The lock file, if this command uses one.
    pub lock: Option<ActiveLock>,
    /// The likely mistakes that do not keep the pipeline from running.
    pub warnings: Vec<Diagnostic>,
}

impl Workflow {
    /// Parses and checks a pipeline. On failure, it returns all the errors that it could find.
    pub fn new(
        layers: Arc<FileLayers>,
        overrides: &[Override],
        registry: &'static [RegisteredOperator],
        has_known_sources: HasKnownSources,
    ) -> Result<Self, Vec<Diagnostic>> {
        let mut diagnostics = vec![];
        let gathers = |op: &str| {
            registry.iter().any(|definition| definition.spec.gathers && definition.spec.name == op)
        };
        let Some(mut pipeline) = Pipeline::parse(layers, overrides, gathers, &mut diagnostics)
        else {
            return Err(diagnostics);
        };
        let drafts = resolve_stages(&pipeline, registry, has_known_sources, &mut diagnostics);
        if !diagnostics.is_empty() {
            return Err(deduplicate_and_blame(&pipeline, diagnostics));
        }
        let warnings = drafts.iter().flatten().flat_map(|draft| draft.warnings.clone()).collect();
        let warnings = deduplicate_and_blame(&pipeline, warnings);
        let stages: Option<Vec<ResolvedStage>> = std::iter::zip(&mut pipeline.stages, drafts)
            .map(|((name, declaration), draft)| draft?.finish(name.clone(), declaration.take()?))
            .collect();
        let stages = stages.ok_or(diagnostics)?;
        let clashes = servers::clashing_servers(&stages);
        if !clashes.is_empty() {
            return Err(clashes);
        }
        Ok(Self { pipeline, graph: dependency_graph(&stages), stages, lock: None, warnings })
    }

    /// Returns the lock file, if `--locked` was given.
    pub fn binding_lock(&self) -> Option<&ActiveLock> {
        self.lock.as_ref().filter(|lock| lock.is_binding())
    }

    /// Returns the stage that has this full name.
    pub fn stage_named(&self, name: &str) -> Option<&ResolvedStage> {
        self.stages.get(self.index_of(name)?)
    }

    pub fn index_of(&self, name: &str) -> Option<usize> {
        self.pipeline.stages.get_index_of(name)
    }

    /// Picks the results that a stage needs out of `outcomes`, which are indexed by stage. The
    /// error names the stages that have no result.
    pub(super) fn gather_inputs(
        &self,
        index: usize,
        outcomes: &[Option<StageOutcome>],
    ) -> Result<InputRecords, String> {
        let mut records = HashMap::new();
        let mut missing = BTreeSet::new();
        for input in self.graph.dependencies(index) {
            if let Some(record) = outcomes[input].as_ref().and_then(|input| input.record.clone()) {
                records.insert(input, record);
            } else {
                missing.insert(input);
            }
        }
        if !missing.is_empty() {
            return Err(quoted_few(missing.into_iter().map(|input| &self.stages[input].name)));
        }
        Ok(InputRecords(records))
    }

    /// Returns whether a stage reads something that is neither a table nor a service, such as a
    /// local model. Only such a stage gets a GPU, and waits for its share of the threads.
    pub(super) fn is_heavy(&self, stage: &ResolvedStage) -> bool {
        let is_service = |edge: &InputEdge| self.stages[edge.stage].operator.endpoint().is_some();
        stage.input_edges().any(|edge| edge.kind != ArtifactKind::TABLE && !is_service(edge))
    }
}

/// Drops repeated diagnostics, since each arm of a matrix repeats its stage's errors. A diagnostic
/// that a `--set` caused then points at that argument instead of at the file.
fn deduplicate_and_blame(pipeline: &Pipeline, diagnostics: Vec<Diagnostic>) -> Vec<Diagnostic> {
    let unique: IndexSet<Diagnostic> = diagnostics.into_iter().collect();
    let mut diagnostics: Vec<Diagnostic> = unique.into_iter().collect();
    for diagnostic in diagnostics.iter_mut().take(MAX_BLAMED_DIAGNOSTICS) {
        if let Some(argument) = pipeline.override_at(&diagnostic.span) {
            diagnostic.span = Span::Argument(argument.to_owned());
        }
    }
    diagnostics
}

/// Builds the graph that stages are scheduled by.
///
/// A pinned stage does not depend on its inputs. It depends only on the stages upstream of it that
/// load a model, since its result may refer to their files.
fn dependency_graph(stages: &[ResolvedStage]) -> DependencyGraph {
    let is_pinned = |index: usize| stages[index].declaration.pin.is_some();
    let loads_model = |stage: &ResolvedStage| {
        stage.inputs.is_empty()
            && stage.outputs.iter().any(|output| output.kind != ArtifactKind::TABLE)
    };
    let mut dependencies = vec![];
    for (index, stage) in stages.iter().enumerate() {
        dependencies.extend(stage.input_edges().map(|edge| (index, edge.stage)));
    }
    let declared = DependencyGraph::new(stages.len(), dependencies.iter().copied());

    dependencies.retain(|&(reader, _)| !is_pinned(reader));
    for pinned in (0..stages.len()).filter(|&index| is_pinned(index)) {
        for upstream in declared.topological_order([pinned]) {
            if upstream != pinned && loads_model(&stages[upstream]) {
                dependencies.push((pinned, upstream));
            }
        }
    }
    DependencyGraph::new(stages.len(), dependencies)
}
