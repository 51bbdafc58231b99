//! Expands each declared stage into one stage for each arm, and resolves the inputs of each arm.

use std::collections::HashSet;
use std::sync::LazyLock;

use indexmap::IndexMap;
use serde_json::Value;

use super::declared::{
    DeclaredStage, DeclaredStages, MAX_STAGES, UnresolvedInputRef, input_references,
    too_many_stages,
};
use super::diagnostic::{Diagnostic, YamlPath};
use super::graph::DependencyGraph;
use super::matrix::ArmGrid;
use super::origin::{OriginMap, ValueOrigin};
use super::overrides::Override;
use super::params::{PipelineParams, placeholder_names};
use super::reference::{Arm, StageRef};
use super::{ResolvedInputRef, Stage, schema, syntax};
use crate::text::{quoted, suggest};

/// The file-level values that apply to every stage.
pub struct PipelineWideValues<'a> {
    pub params: &'a PipelineParams,
    pub overrides: &'a [Override],
    pub default_seed: u64,
}

/// The declared stages with their axes resolved, ready to be expanded into arms.
pub struct MatrixExpander<'a> {
    declared: &'a DeclaredStages,
    context: PipelineWideValues<'a>,
    /// The axes of each declared stage, or `None` where an error left them unknown.
    grids: Vec<Option<ArmGrid>>,
    /// For each declared stage, the index of its first arm among the expanded stages.
    first_arm_indices: Vec<usize>,
}

impl<'a> MatrixExpander<'a> {
    pub fn new(
        declared: &'a DeclaredStages,
        context: PipelineWideValues<'a>,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Self {
        let grids = resolve_grids(declared, diagnostics);
        let mut first_arm_indices = Vec::with_capacity(grids.len());
        let mut next_index = 0;
        for grid in &grids {
            first_arm_indices.push(next_index);
            next_index += grid.as_ref().map_or(1, ArmGrid::arm_count);
        }
        let expander = Self { declared, context, grids, first_arm_indices };
        // After an error, the stage that uses an axis may be one that could not be read.
        if diagnostics.is_empty() {
            expander.report_unused_axes(diagnostics);
        }
        expander
    }

    /// Returns the stages that were read and whose axes are known.
    fn resolved_stages(&self) -> impl Iterator<Item = (&DeclaredStage, &ArmGrid)> {
        let stages = self.declared.values().zip(&self.grids);
        stages.filter_map(|(stage, grid)| stage.as_ref().zip(grid.as_ref()))
    }

    /// Reports each axis that no `${name}` uses and that does not narrow an axis of an input.
    fn report_unused_axes(&self, diagnostics: &mut Vec<Diagnostic>) {
        let mut used: HashSet<&YamlPath> = HashSet::new();
        for (stage, grid) in self.resolved_stages().filter(|(_, grid)| !grid.axes.is_empty()) {
            let named = placeholder_names(&stage.body).into_iter();
            used.extend(named.filter_map(|name| grid.axis(name)).map(|axis| &axis.yaml_path));

            let input_grids: Vec<&ArmGrid> = stage
                .dependencies
                .iter()
                .map(|dependency| StageRef::parse(&dependency.text).stage)
                .filter_map(|name| self.grids[self.declared.get_index_of(name)?].as_ref())
                .collect();
            for axis in &stage.own_grid.axes {
                if input_grids.iter().any(|input| input.axis(&axis.name).is_some()) {
                    used.insert(&axis.yaml_path);
                }
            }
        }
        let axes = self.resolved_stages().flat_map(|(stage, _)| &stage.own_grid.axes);
        for axis in axes.filter(|axis| !used.contains(&axis.yaml_path)) {
            let name = &axis.name;
            let message =
                format!("nothing reads the axis `{name}`, so its arms would all be the same");
            let location = if name == "seed" { "beside `op`" } else { "under `with`" };
            let hint = format!("use it {location}, as in `{name}: ${{{name}}}`");
            diagnostics.push(axis.yaml_path.key_error(message).hint(hint));
        }
    }

    /// Returns the expanded stages by full name. A stage is `None` if errors kept it from being read.
    pub fn expand(&self, diagnostics: &mut Vec<Diagnostic>) -> IndexMap<String, Option<Stage>> {
        let mut stages = IndexMap::new();
        for ((name, declared), grid) in self.declared.iter().zip(&self.grids) {
            let Some((declared, grid)) = declared.as_ref().zip(grid.as_ref()) else {
                stages.insert(name.clone(), None);
                continue;
            };
            let errors_before = diagnostics.len();
            if grid.arm_count() > 1 {
                let bytes = declared.body.to_string().len().saturating_mul(grid.arm_count());
                let counted = self.context.params.count_expansion(bytes, &declared.yaml_path);
                diagnostics.extend(counted.err());
            }
            for arm_index in 0..grid.arm_count() {
                // After an error the other arms are skipped, since they would mostly repeat it.
                let stage = if diagnostics.len() == errors_before {
                    self.expand_arm(name, declared, grid, arm_index, diagnostics)
                } else {
                    None
                };
                stages.insert(format!("{name}{}", grid.arm(arm_index)), stage);
            }
        }
        stages
    }

    fn expand_arm(
        &self,
        name: &str,
        declared: &DeclaredStage,
        grid: &ArmGrid,
        arm_index: usize,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<Stage> {
        static SCHEMA: LazyLock<Value> = LazyLock::new(schema::schema_of::<syntax::StageYaml>);
        let path = &declared.yaml_path;
        let arm = grid.arm(arm_index);

        let errors_before = diagnostics.len();
        let mut body = declared.body.clone();
        let mut origins = self.substitute_arm(&mut body, declared, grid, arm_index, diagnostics);
        let is_substituted = diagnostics.len() == errors_before;
        let inputs = self.resolve_inputs(&body["inputs"], declared, &arm);
        // The schema is checked even after a failed substitution, to report its errors too.
        let syntax: syntax::StageYaml =
            schema::check_and_deserialize(&SCHEMA, body, path, diagnostics)?;
        if !is_substituted {
            return None;
        }
        if syntax.pin.is_some() && !grid.axes.is_empty() {
            let message = "a stage with arms cannot be pinned";
            let hint =
                "a pin names one result; keep one arm, as in `inputs: {model: sft@lr=0.001}`";
            diagnostics.push(path.join("pin").key_error(message).hint(hint));
        }

        let mut with = syntax.with.unwrap_or_default().into();
        let overrides = self.context.overrides.iter();
        for set in overrides.filter(|set| set.targets_stage() && set.path[0] == name) {
            diagnostics.extend(check_override_keeps_axes(set, declared, grid).err());
            let target =
                set.keys_under_with().iter().fold(path.join("with"), |path, key| path.join(key));
            origins.insert(target, ValueOrigin::Argument(set.text.clone()));
            diagnostics.extend(set.apply(&mut with).err());
        }
        Some(Stage {
            name: name.to_owned(),
            arm,
            yaml_path: path.clone(),
            op: syntax.op,
            with,
            inputs,
            seed: syntax.seed.unwrap_or(self.context.default_seed),
            resources: syntax.resources.unwrap_or_default(),
            pin: syntax.pin,
            origins,
        })
    }

    /// Substitutes the parameters and one arm's axis values into `body`, and returns their origins.
    fn substitute_arm(
        &self,
        body: &mut Value,
        declared: &DeclaredStage,
        grid: &ArmGrid,
        arm_index: usize,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> OriginMap {
        let mut scope = self.context.params.scope(grid.bindings(arm_index));
        for key in ["with", "seed", "resources", "pin"] {
            if let Some(value) = body.get_mut(key) {
                scope.substitute(value, &declared.yaml_path.join(key), diagnostics);
            }
        }
        // `inputs` sees only the stage's own axes, as it did when the dependencies were found.
        let mut own_bindings = grid.bindings(arm_index);
        own_bindings.retain(|(axis, _)| declared.own_grid.axis(axis).is_some());
        let mut inputs_scope = self.context.params.scope(own_bindings);
        if let Some(inputs) = body.get_mut("inputs") {
            inputs_scope.substitute(inputs, &declared.yaml_path.join("inputs"), diagnostics);
        }
        scope.origins.append(inputs_scope.origins);
        scope.origins
    }

    /// Resolves the references of each input. An input that is left empty gets an empty list.
    fn resolve_inputs(
        &self,
        inputs: &Value,
        consumer: &DeclaredStage,
        arm: &Arm,
    ) -> IndexMap<String, Vec<ResolvedInputRef>> {
        let mut resolved: IndexMap<String, Vec<ResolvedInputRef>> =
            schema::keys_of(inputs).map(|name| (name.clone(), vec![])).collect();
        for reference in input_references(inputs, &consumer.yaml_path) {
            let UnresolvedInputRef { input, yaml_path, text } = reference;
            resolved[&input].push(self.resolve_reference(&text, yaml_path, consumer, arm));
        }
        resolved
    }

    /// Finds the arms of an input stage that one `arm` of `consumer` reads.
    ///
    /// On each axis of the input stage, the value is the one that the reference fixes, or else the
    /// one that `arm` has. If there is neither, the axis is gathered and all its values are read.
    fn resolve_reference(
        &self,
        text: &str,
        yaml_path: YamlPath,
        consumer: &DeclaredStage,
        arm: &Arm,
    ) -> ResolvedInputRef {
        let StageRef { stage, output, fixed } = StageRef::parse(text);
        let output = output.map(str::to_owned);
        let mut resolved =
            ResolvedInputRef { yaml_path, output, fixed: Arm::default(), producers: vec![] };
        let Some(stage_index) = self.declared.get_index_of(stage) else { return resolved };
        let Some(grid) = &self.grids[stage_index] else { return resolved };

        let fixed_value =
            |axis: &str| fixed.iter().find(|(name, _)| *name == axis).map(|(_, value)| *value);
        let is_gathered = |axis: &str| fixed_value(axis).is_none() && consumer.gathers_axis(axis);
        let arm_indices = grid.select_arms(|axis| {
            let own_value = arm.get(&axis.name).map(|setting| setting.label.as_str());
            axis.index_of(fixed_value(&axis.name).or(own_value)?)
        });
        resolved.fixed = grid.arm(arm_indices[0]).filter_axes(|axis| fixed_value(axis).is_some());
        for arm_index in arm_indices {
            let gathered = grid.arm(arm_index).filter_axes(is_gathered);
            resolved.producers.push((self.first_arm_indices[stage_index] + arm_index, gathered));
        }
        resolved
    }
}

/// Checks that a `--set STAGE.KEY` does not overwrite a value that varies along an axis.
fn check_override_keeps_axes(
    set: &Override,
    declared: &DeclaredStage,
    grid: &ArmGrid,
) -> Result<(), Diagnostic> {
    let overwritten =
        set.keys_under_with().iter().fold(&declared.body["with"], |value, key| &value[key]);
    match placeholder_names(overwritten).into_iter().find(|name| grid.axis(name).is_some()) {
        Some(axis) => Err(set
            .error(format!("this value comes from the axis `{axis}`"))
            .hint(format!("set the axis: --set {axis}=…"))),
        None => Ok(()),
    }
}

/// Works out the axes of each stage, inputs first. A stage gets `None` if an error hides its axes.
fn resolve_grids(
    declared: &DeclaredStages,
    diagnostics: &mut Vec<Diagnostic>,
) -> Vec<Option<ArmGrid>> {
    let graph = build_graph(declared, diagnostics);
    let has_axes = declared.values().flatten().any(|stage| !stage.own_grid.axes.is_empty());
    let mut grids: Vec<Option<ArmGrid>> = vec![None; declared.len()];
    let mut total_arms = 0usize;
    for index in graph.topological_order(0..declared.len()) {
        let Some(stage) = &declared[index] else { continue };
        // If an input's axes are unknown, every `${axis}` in this stage would be reported too.
        if has_axes && graph.dependencies(index).any(|input| grids[input].is_none()) {
            continue;
        }
        match stage.resolve_grid(|name| grids[declared.get_index_of(name)?].as_ref()) {
            Ok(grid) => {
                total_arms = total_arms.saturating_add(grid.arm_count());
                grids[index] = Some(grid);
            }
            Err(diagnostic) => diagnostics.push(diagnostic),
        }
        if total_arms > MAX_STAGES {
            diagnostics.push(too_many_stages(&stage.yaml_path));
            grids.fill(None);
            break;
        }
    }
    grids
}

/// A dependency between two declared stages, with the reference that creates it.
struct StageEdge<'a> {
    consumer: usize,
    producer: usize,
    reference_path: &'a YamlPath,
}

/// Builds the graph of the declared stages. Reports the inputs that name no stage, and each cycle.
fn build_graph(declared: &DeclaredStages, diagnostics: &mut Vec<Diagnostic>) -> DependencyGraph {
    let mut edges = vec![];
    for (consumer, stage) in declared.values().enumerate() {
        for dependency in stage.iter().flat_map(|stage| &stage.dependencies) {
            let name = StageRef::parse(&dependency.text).stage;
            let reference_path = &dependency.yaml_path;
            if let Some(producer) = declared.get_index_of(name) {
                edges.push(StageEdge { consumer, producer, reference_path });
            } else {
                let message = format!("there is no stage `{name}`");
                let hint = suggest(name, declared.keys());
                diagnostics.push(reference_path.value_error(message).hint(hint));
            }
        }
    }
    let graph = DependencyGraph::new(
        declared.len(),
        edges.iter().map(|edge| (edge.consumer, edge.producer)),
    );
    for cycle in graph.cycles() {
        let names = quoted(cycle.iter().map(|&index| declared.keys()[index].clone()));
        let message = match cycle.len() {
            1 => format!("{names} is its own input: a cycle"),
            _ => format!("{names} form a cycle"),
        };
        let first_edge =
            edges.iter().find(|edge| edge.consumer == cycle[0] && cycle.contains(&edge.producer));
        if let Some(edge) = first_edge {
            let hint = "a stage cannot depend on its own result; change one of these inputs";
            diagnostics.push(edge.reference_path.value_error(message).hint(hint));
        }
    }
    graph
}
