//! What an operator uses to validate its parameters before anything runs.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::engine::source::resolve_path;
use crate::pipeline::diagnostic::Diagnostic;
use crate::pipeline::{Pipeline, ResolvedInputRef, Stage};

/// The argument of `Operator::check`. It describes the stage, and ties each error to its place in the YAML.
pub struct ParamChecker<'a> {
    pub(in crate::engine) pipeline: &'a Pipeline,
    pub(in crate::engine) declaration: &'a Stage,
    /// The stage's parameters with their defaults filled in, and the schema that has those defaults.
    pub(in crate::engine) parameters: &'a Value,
    pub(in crate::engine) schema: &'a Value,
    pub(in crate::engine) diagnostics: &'a mut Vec<Diagnostic>,
    pub(in crate::engine) warnings: &'a mut Vec<Diagnostic>,
    /// Whether the stage's source files must exist here. They need not if a lock file, or the run
    /// that submitted this Slurm job, has already said what they are.
    pub needs_files: bool,
}

impl ParamChecker<'_> {
    /// Returns how many stages the pipeline names for `input`.
    pub fn input_count(&self, input: &str) -> usize {
        self.declaration.inputs.get(input).map_or(0, Vec::len)
    }

    /// Returns whether a stage with the operator `op` feeds `input`.
    pub fn is_fed_by(&self, input: &str, op: &str) -> bool {
        let links = self.declaration.inputs.get(input).into_iter().flatten();
        let mut producers = links.flat_map(|link| &link.producers);
        producers.any(|(index, _)| {
            self.pipeline.stages[*index].as_ref().is_some_and(|stage| stage.op == op)
        })
    }

    /// Returns the matrix axes that are gathered from each stage that feeds `input`. Returns `None`
    /// if the input is not given, or has an error of its own.
    pub fn gathered_axes(&self, input: &str) -> Option<Vec<Vec<String>>> {
        let axes_of = |link: &ResolvedInputRef| {
            let (_, gathered) = link.producers.first()?;
            Some(gathered.0.iter().map(|setting| setting.axis.clone()).collect())
        };
        self.declaration.inputs.get(input)?.iter().map(axes_of).collect()
    }

    /// Resolves `text`, the value of `parameter`, to a path.
    pub fn path(&self, parameter: &str, text: &str) -> PathBuf {
        resolve_path(self.pipeline, self.declaration, parameter, text)
    }

    /// Returns the folder of the pipeline file that sets `parameter`.
    pub fn pipeline_folder(&self, parameter: &str) -> &Path {
        self.pipeline.folder_of_file_setting(self.declaration, parameter)
    }

    /// Reports an error in `parameter`, which is a key under `with`, or several joined by dots.
    pub fn fail(&mut self, parameter: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.diagnostics
            .push(self.declaration.yaml_path_of(parameter).value_error(message).hint(hint));
    }

    /// Reports a likely mistake in `parameter` that does not keep the pipeline from running.
    pub fn warn(&mut self, parameter: &str, message: impl Into<String>, hint: impl Into<String>) {
        self.warnings
            .push(self.declaration.yaml_path_of(parameter).value_error(message).hint(hint));
    }

    /// Reports an error in what feeds `input`.
    pub fn fail_input(&mut self, input: &str, message: impl Into<String>, hint: impl Into<String>) {
        let yaml_path = self.declaration.yaml_path.join("inputs").join(input);
        self.diagnostics.push(yaml_path.value_error(message).hint(hint));
    }

    /// Warns of each of `parameters` that differs from its default. `condition` follows the words
    /// "has no effect", as in "with `temperature: 0`".
    pub fn warn_unused(&mut self, parameters: &[&str], condition: &str) {
        for parameter in parameters {
            let (name, nested) = parameter
                .split_once('.')
                .map_or((*parameter, None), |(name, nested)| (name, Some(nested)));
            let at_path = |value: &Value| nested.map_or(value, |nested| &value[nested]).clone();
            if at_path(&self.parameters[name])
                != at_path(&self.schema["properties"][name]["default"])
            {
                self.warn(
                    parameter,
                    format!("`{parameter}` has no effect {condition}"),
                    "remove it",
                );
            }
        }
    }
}
