//! Reads a stage as the file declares it, and works out its axes from its `matrix` and its inputs.

use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use super::matrix::{ArmGrid, MatrixAxis};
use super::origin::OriginMap;
use super::overrides::Override;
use super::params::{PipelineParams, placeholder_names};
use super::reference::StageRef;
use crate::table::cell;
use crate::text::{quoted, suggest};

/// The limit on the stages of one pipeline, where each arm counts as a stage.
pub const MAX_STAGES: usize = 100_000;

/// The declared stages by name, in file order. A stage is `None` if errors kept it from being read.
pub type DeclaredStages = IndexMap<String, Option<DeclaredStage>>;

/// One entry under `stages`, before it is expanded into arms.
pub struct DeclaredStage {
    pub yaml_path: YamlPath,
    /// The stage's YAML without `matrix`. Its `${name}` placeholders are not substituted yet.
    pub body: Value,
    /// The axes of the stage's own `matrix`, without those that it inherits from its inputs.
    pub own_grid: ArmGrid,
    /// Every distinct reference that its `inputs` hold in any arm.
    pub dependencies: IndexSet<UnresolvedInputRef>,
    /// Whether its operator takes all the arms of an input at once.
    pub gathers: bool,
    /// The origins of the values in `matrix` that come from a parameter or from `--set`.
    pub matrix_origins: OriginMap,
}

/// One unresolved reference under a stage's `inputs`, such as `model: sft@lr=0.001`.
#[derive(PartialEq, Eq, Hash)]
pub struct UnresolvedInputRef {
    /// The name of the operator's input, which is `model` in the example.
    pub input: String,
    pub yaml_path: YamlPath,
    pub text: String,
}

/// An axis of one of a stage's inputs, with the name of the first input stage that has it.
#[derive(Clone, Copy)]
struct InputAxis<'a> {
    axis: &'a Rc<MatrixAxis>,
    stage: &'a str,
}

/// Returns the references in `inputs`. Values that are not text are skipped here, and reported when
/// the stage is checked against its schema.
pub fn input_references(inputs: &Value, stage_path: &YamlPath) -> Vec<UnresolvedInputRef> {
    let mut references = vec![];
    for (input, value) in inputs.as_object().into_iter().flatten() {
        let input_path = stage_path.join("inputs").join(input);
        let items = as_list(value);
        for (index, item) in items.iter().enumerate() {
            let Some(text) = item.as_str() else { continue };
            let yaml_path =
                if items.len() == 1 { input_path.clone() } else { input_path.join(index) };
            references.push(UnresolvedInputRef {
                input: input.clone(),
                yaml_path,
                text: text.into(),
            });
        }
    }
    references
}

/// Returns the items of a list, and treats any other value as a list of one.
fn as_list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn too_many_stages(path: &YamlPath) -> Diagnostic {
    path.key_error(format!("with its arms, the pipeline has more than {MAX_STAGES} stages"))
        .hint("every combination of values is an arm; use fewer values or axes")
}

impl DeclaredStage {
    /// Reads the stage's `matrix` and `inputs`. Returns `None` if either has an error.
    pub fn read(
        yaml_path: YamlPath,
        mut body: Value,
        gathers: bool,
        params: &PipelineParams,
        overrides: &[Override],
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let errors_before = diagnostics.len();
        let matrix_path = yaml_path.join("matrix");
        let matrix = body.as_object_mut().and_then(|body| body.shift_remove("matrix"));
        let mut matrix = matrix.unwrap_or_default();
        let mut scope = params.scope(vec![]);
        scope.substitute(&mut matrix, &matrix_path, diagnostics);
        let matrix = match matrix {
            Value::Object(matrix) => matrix,
            Value::Null => Map::new(),
            _ => {
                let hint = "write each axis with its values: `matrix: {lr: [1e-4, 1e-3]}`";
                diagnostics.push(matrix_path.value_error("`matrix` must be a map").hint(hint));
                return None;
            }
        };

        let mut own_grid = ArmGrid::default();
        let mut matrix_origins = scope.origins;
        for (name, mut values) in matrix {
            if let Some(binding) = Override::last_binding(overrides, &name) {
                values = binding.value;
                matrix_origins.insert(matrix_path.join(&name), binding.origin);
            }
            match MatrixAxis::read(&name, values, matrix_path.join(&name), &matrix_origins) {
                Ok(axis) => own_grid.axes.push(Rc::new(axis)),
                Err(diagnostic) => diagnostics.push(diagnostic),
            }
        }
        if own_grid.arm_count() > MAX_STAGES {
            diagnostics.push(too_many_stages(&matrix_path));
        }
        if diagnostics.len() > errors_before {
            return None;
        }

        let dependencies = IndexSet::new();
        let mut stage = Self { yaml_path, body, own_grid, dependencies, gathers, matrix_origins };
        stage.dependencies = stage.find_dependencies(params, diagnostics)?;
        Some(stage)
    }

    /// Substitutes `inputs` for each combination of the axes that it uses, and collects the
    /// references. Returns `None` after an error.
    ///
    /// Only the stage's own axes can select an input, since inherited axes are not known until the
    /// inputs are.
    fn find_dependencies(
        &self,
        params: &PipelineParams,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<IndexSet<UnresolvedInputRef>> {
        let inputs = &self.body["inputs"];
        let used_names = placeholder_names(inputs);
        let grid = self.own_grid.filter_axes(|axis| used_names.contains(&axis));
        let added_bytes = inputs.to_string().len().saturating_mul(grid.arm_count() - 1);
        if added_bytes > 0
            && let Err(diagnostic) = params.count_expansion(added_bytes, &self.yaml_path)
        {
            diagnostics.push(diagnostic);
            return None;
        }

        let errors_before = diagnostics.len();
        let inputs_path = self.yaml_path.join("inputs");
        let mut dependencies = IndexSet::new();
        for arm_index in 0..grid.arm_count() {
            let mut inputs = inputs.clone();
            let mut scope = params.scope(grid.bindings(arm_index));
            scope.substitute(&mut inputs, &inputs_path, diagnostics);
            if diagnostics.len() > errors_before {
                return None;
            }
            dependencies.extend(input_references(&inputs, &self.yaml_path));
        }
        Some(dependencies)
    }

    /// Returns whether the stage takes all the arms along `axis` at once, and so does not inherit it.
    pub fn gathers_axis(&self, axis: &str) -> bool {
        let gather = &self.body["gather"];
        self.gathers
            && self.own_grid.axis(axis).is_none()
            && (gather.is_null() || as_list(gather).iter().any(|name| name == axis))
    }

    /// Returns all the axes of the stage: those of its inputs that it neither fixes nor gathers,
    /// followed by the rest of its own. `grid_of` gives the axes of an input stage.
    pub fn resolve_grid<'a>(
        &self,
        grid_of: impl Fn(&str) -> Option<&'a ArmGrid>,
    ) -> Result<ArmGrid, Diagnostic> {
        let mut input_axes: IndexMap<&str, InputAxis> = IndexMap::new();
        for dependency in &self.dependencies {
            let StageRef { stage, fixed, .. } = StageRef::parse(&dependency.text);
            let Some(grid) = grid_of(stage) else { continue };
            for &(axis, value) in &fixed {
                check_fixed_axis(grid, stage, axis, value, &dependency.yaml_path)?;
            }
            for axis in &grid.axes {
                if fixed.iter().all(|(name, _)| *name != axis.name) {
                    let current = InputAxis { axis, stage };
                    let first = *input_axes.entry(&axis.name).or_insert(current);
                    self.check_axis_values(first, current, &dependency.yaml_path)?;
                }
            }
        }
        let input_axis_names: Vec<&str> = input_axes.keys().copied().collect();
        self.check_gather(&input_axis_names)?;

        // An own axis with the name of an inherited one takes its position, and narrows its values.
        let inherited = input_axes
            .iter()
            .filter(|(name, _)| !self.gathers_axis(name))
            .map(|(name, input)| self.own_grid.axis(name).unwrap_or(input.axis));
        let added = self.own_grid.axes.iter().filter(|axis| !input_axes.contains_key(&*axis.name));
        Ok(ArmGrid { axes: inherited.chain(added).cloned().collect() })
    }

    /// Checks that every arm of this stage will find an arm of the `current` input to read.
    /// `first` is the first input that has an axis of the same name.
    fn check_axis_values(
        &self,
        first: InputAxis,
        current: InputAxis,
        reference_path: &YamlPath,
    ) -> Result<(), Diagnostic> {
        let InputAxis { axis, stage } = current;
        let name = &axis.name;
        if let Some(own_axis) = self.own_grid.axis(name) {
            if own_axis.is_subset_of(axis) {
                return Ok(());
            }
            let message = format!("`{stage}` has no arm for some of these values of `{name}`");
            let hint = "keep to its values, or give this axis another name";
            return Err(own_axis.yaml_path.value_error(message).hint(hint));
        }
        if self.gathers_axis(name)
            || (first.axis.is_subset_of(axis) && axis.is_subset_of(first.axis))
        {
            return Ok(());
        }
        let message = format!("`{}` and `{stage}` have different values for `{name}`", first.stage);
        let hint = format!(
            "rename one of the axes, or give this stage a `matrix` with the values of `{name}` that they share"
        );
        Err(reference_path.value_error(message).hint(hint))
    }

    /// Checks that `gather` is in the right place, and names only axes that the inputs have.
    fn check_gather(&self, input_axes: &[&str]) -> Result<(), Diagnostic> {
        if self.gathers && self.body["with"].get("gather").is_some() {
            let path = self.yaml_path.join("with").join("gather");
            let hint = "move it out of `with`, to stand beside `op`";
            return Err(path.key_error("`gather` is not a parameter").hint(hint));
        }
        let gather = &self.body["gather"];
        if gather.is_null() {
            return Ok(());
        }
        let path = self.yaml_path.join("gather");
        if !self.gathers {
            let hint =
                "it runs once for each arm of its inputs; `eval.compare` and `select.best` gather";
            return Err(path.key_error("this operator cannot gather arms").hint(hint));
        }
        for name in as_list(gather).iter().map(cell::display) {
            if !input_axes.contains(&&*name) {
                let message = format!("no input has the axis `{name}`");
                return Err(path.value_error(message).hint(suggest(&name, input_axes)));
            }
        }
        Ok(())
    }
}

/// Checks one `@AXIS=VALUE` of a reference to `stage`, whose axes are `grid`.
fn check_fixed_axis(
    grid: &ArmGrid,
    stage: &str,
    name: &str,
    value: &str,
    reference_path: &YamlPath,
) -> Result<(), Diagnostic> {
    const MAX_LISTED_VALUES: usize = 24;
    let Some(axis) = grid.axis(name) else {
        let hint = suggest(name, grid.axes.iter().map(|axis| &axis.name));
        return Err(reference_path
            .value_error(format!("`{stage}` has no axis `{name}`"))
            .hint(hint));
    };
    if axis.index_of(value).is_none() {
        let message = format!("`{stage}` has no arm with `{name}={value}`");
        let labels = quoted(axis.values.keys().take(MAX_LISTED_VALUES));
        return Err(reference_path.value_error(message).hint(format!("choose from {labels}")));
    }
    Ok(())
}
