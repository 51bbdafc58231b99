//! Turns the YAML text of a pipeline into a checked graph of stages.
//!
//! The passes run in this order: `yaml` parses each file, `layers` merges the files of an `extends`
//! chain, `params` resolves the parameters, `declared` reads each stage's matrix and inputs, and
//! `expand` makes one stage for each arm. A pass pushes diagnostics and goes on where it can, so
//! that one run reports as many errors as possible.

mod declared;
pub mod diagnostic;
mod expand;
pub mod graph;
pub mod layers;
pub mod locate;
mod matrix;
mod origin;
pub mod overrides;
mod params;
pub mod reference;
mod resources;
pub mod schema;
pub mod syntax;
pub mod yaml;

use std::path::Path;
use std::sync::Arc;

use indexmap::{IndexMap, IndexSet};
use serde_json::{Map, Value};

use self::declared::{DeclaredStage, DeclaredStages};
use self::diagnostic::{Diagnostic, Span, YamlPath};
use self::expand::{MatrixExpander, PipelineWideValues};
use self::layers::FileLayers;
use self::origin::{OriginMap, ValueOrigin};
use self::overrides::Override;
use self::params::PipelineParams;
use self::reference::Arm;
pub use self::reference::{NAME_RULE, is_valid_name};
pub use self::resources::Resources;
pub use self::schema::check_and_deserialize;
use crate::text::suggest;

/// A pipeline with its files merged, its parameters substituted and its matrices expanded.
pub struct Pipeline {
    pub layers: Arc<FileLayers>,
    pub overrides: Vec<Override>,
    /// The stages by full name (`sft@lr=0.001`), in file order. A stage is `None` if errors kept it
    /// from being read.
    pub stages: IndexMap<String, Option<Stage>>,
    /// The origins of the matrix values that come from a parameter or from `--set`.
    matrix_origins: OriginMap,
}

/// A stage after expansion: either a stage without a matrix, or one arm of a stage that has one.
pub struct Stage {
    /// The name that the file gives it, without any `@AXIS=VALUE`.
    pub name: String,
    pub arm: Arm,
    pub yaml_path: YamlPath,
    pub op: String,
    /// The operator's parameters, which have not yet been checked against its schema.
    pub with: Value,
    pub inputs: IndexMap<String, Vec<ResolvedInputRef>>,
    pub seed: u64,
    pub resources: Resources,
    pub pin: Option<String>,
    origins: OriginMap,
}

/// One reference under a stage's `inputs`, resolved to the stages that it names.
pub struct ResolvedInputRef {
    pub yaml_path: YamlPath,
    pub output: Option<String>,
    /// The axis values that the reference itself fixes with `@AXIS=VALUE`.
    pub fixed: Arm,
    /// For each stage that is referred to, its index in `Pipeline::stages` and its values on the
    /// gathered axes. The list is empty if an error kept the reference from being resolved.
    pub producers: Vec<(usize, Arm)>,
}

impl Stage {
    /// Returns whether the value of `parameter`, or the start of its text, comes from this `--set`.
    pub fn is_set_by(&self, parameter: &str, set: &Override) -> bool {
        matches!(self.origin_of(parameter), ValueOrigin::Argument(text) if text == set.text)
    }

    /// Returns the place of `parameter`, which is a key under `with`, or several joined by dots.
    pub fn yaml_path_of(&self, parameter: &str) -> YamlPath {
        parameter.split('.').fold(self.yaml_path.join("with"), |path, key| path.join(key))
    }

    fn origin_of(&self, parameter: &str) -> ValueOrigin {
        self.origins.origin_of(&self.yaml_path_of(parameter))
    }
}

impl Pipeline {
    /// Runs every pass after YAML parsing. Returns `None` if errors leave the list of stages unknown.
    ///
    /// `op_gathers` says whether an operator takes all the arms of an input at once.
    pub fn parse(
        layers: Arc<FileLayers>,
        overrides: &[Override],
        op_gathers: impl Fn(&str) -> bool,
        diagnostics: &mut Vec<Diagnostic>,
    ) -> Option<Self> {
        let file = read_top_level(layers.merge(diagnostics), diagnostics)?;
        let params = PipelineParams::new(file.params.unwrap_or_default(), overrides, diagnostics);
        let default_seed = read_seed(file.seed, &params, diagnostics).unwrap_or(0);

        let mut declared = DeclaredStages::new();
        for (name, body) in file.stages.unwrap_or_default() {
            let path = YamlPath::root().join("stages").join(&name);
            if !is_valid_name(&name) {
                let message = format!("a stage cannot be called `{name}`");
                diagnostics.push(path.key_error(message).hint(NAME_RULE));
            }
            let gathers = body["op"].as_str().is_some_and(&op_gathers);
            let stage = DeclaredStage::read(path, body, gathers, &params, overrides, diagnostics);
            // A name with `@`, which was reported above, could collide with the full name of an arm.
            declared.insert(name.replace('@', "\u{fffd}"), stage);
        }

        let context = PipelineWideValues { params: &params, overrides, default_seed };
        let stages = MatrixExpander::new(&declared, context, diagnostics).expand(diagnostics);
        for set in overrides {
            diagnostics.extend(check_override_target(set, &declared, &params).err());
        }
        let mut matrix_origins = OriginMap::default();
        for stage in declared.into_values().flatten() {
            matrix_origins.append(stage.matrix_origins);
        }
        Some(Self { layers, overrides: overrides.to_vec(), stages, matrix_origins })
    }

    pub fn path(&self) -> &Path {
        &self.layers.top().path
    }

    /// Returns the text of the `--set` that put the offending value or key at `span`, if one did.
    pub fn override_at(&self, span: &Span) -> Option<&str> {
        /// The length of `stages.NAME.with`. A `--set` can only add keys below that.
        const WITH_DEPTH: usize = 3;
        let stage_origins = self.stages.values().flatten().map(|stage| &stage.origins);
        let mut overridden =
            stage_origins.chain([&self.matrix_origins]).flat_map(OriginMap::set_arguments);
        let (_, argument) = match span {
            Span::Value(path) => overridden.rfind(|(set_path, _)| path.starts_with(set_path))?,
            Span::Key(path) if path.0.len() > WITH_DEPTH => {
                overridden.rfind(|(set_path, _)| set_path.starts_with(path))?
            }
            _ => return None,
        };
        Some(argument)
    }

    /// Returns the folder that a relative path in one of a stage's parameters starts from: the
    /// folder of the file that wrote the value, or the working directory if `--set` gave it.
    pub fn base_folder_of(&self, stage: &Stage, parameter: &str) -> &Path {
        let folder = match stage.origin_of(parameter) {
            ValueOrigin::Argument(_) => None,
            ValueOrigin::File(path) => self.layers.file_defining(&path).path.parent(),
        };
        folder.unwrap_or(Path::new(""))
    }

    /// Returns the folder of the file that wrote one of a stage's parameters, or that of the
    /// pipeline itself if `--set` gave it.
    pub fn folder_of_file_setting(&self, stage: &Stage, parameter: &str) -> &Path {
        let file = match stage.origin_of(parameter) {
            ValueOrigin::Argument(_) => self.layers.top(),
            ValueOrigin::File(path) => self.layers.file_defining(&path),
        };
        file.path.parent().unwrap_or(Path::new(""))
    }
}

/// Checks the top-level keys of the merged file. Unknown keys are reported and then dropped, so
/// that the stages can still be checked.
fn read_top_level(
    mut file: Value,
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<syntax::PipelineYaml> {
    let root = YamlPath::root();
    let schema = schema::schema_of::<syntax::PipelineYaml>();
    let properties = &schema["properties"];
    let mut has_unknown_key = false;
    if let Some(entries) = file.as_object_mut() {
        for key in entries.keys() {
            if !key.starts_with("x-") && properties.get(key).is_none() {
                has_unknown_key = true;
                let suggestion = suggest(key, schema::keys_of(properties));
                let hint = format!("{suggestion} (keys that start with `x-` are free for anchors)");
                let message = format!("`{key}` is not known here");
                diagnostics.push(root.join(key).key_error(message).hint(hint));
            }
        }
        entries.retain(|key, _| properties.get(key).is_some());
    }
    // An unknown key may be a misspelt `stages`, which needs no second diagnostic.
    let stages = &file["stages"];
    if stages.as_object().is_some_and(Map::is_empty) || (stages.is_null() && !has_unknown_key) {
        let hint = "add `stages:`, and under it a name with an `op`";
        diagnostics.push(root.join("stages").key_error("the file has no stages").hint(hint));
        return None;
    }
    check_and_deserialize(&schema, file, &root, diagnostics)
}

/// Returns the file's `seed`, or `None` if it is unset or invalid.
fn read_seed(
    mut seed: Value,
    params: &PipelineParams,
    diagnostics: &mut Vec<Diagnostic>,
) -> Option<u64> {
    let path = YamlPath::root().join("seed");
    params.scope(vec![]).substitute(&mut seed, &path, diagnostics);
    check_and_deserialize::<Option<u64>>(
        &schema::schema_of::<Option<u64>>(),
        seed,
        &path,
        diagnostics,
    )?
}

/// Checks that a `--set` names a parameter, an axis or a stage.
fn check_override_target(
    set: &Override,
    declared: &DeclaredStages,
    params: &PipelineParams,
) -> Result<(), Diagnostic> {
    let name = set.path[0].as_str();
    if set.targets_stage() {
        if declared.contains_key(name) {
            return Ok(());
        }
        let hint = suggest(name, declared.keys());
        return Err(set.error(format!("there is no stage `{name}`")).hint(hint));
    }
    let axes = declared.values().flatten().flat_map(|stage| &stage.own_grid.axes);
    let known: IndexSet<&str> = params.names().chain(axes.map(|axis| axis.name.as_str())).collect();
    // A stage that could not be read may have an axis of this name.
    if known.contains(name) || declared.values().any(Option::is_none) {
        return Ok(());
    }
    let hint = match name {
        "seed" => "declare `seed` under `params`, and write `seed: ${seed}`".to_owned(),
        _ => format!("{}; a stage's own values are set as STAGE.KEY", suggest(name, known)),
    };
    Err(set.error(format!("`params` declares no `{name}`")).hint(hint))
}
