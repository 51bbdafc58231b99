//! What an operator uses to validate its parameters before anything runs.

use std::path::PathBuf;

use crate::engine::source::resolve_path;
use crate::pipeline::diagnostic::Diagnostic;
use crate::pipeline::{Pipeline, ResolvedInputRef, Stage};

/// The argument of `Operator::check`. It describes the stage, and ties each error to its place in the YAML.
pub struct ParamChecker<'a> {
    pub(in crate::engine) pipeline: &'a Pipeline,
    pub(in crate::engine) declaration: &'a Stage,
    pub(in crate::engine) diagnostics: &'a mut Vec<Diagnostic>,
    /// Whether the stage's source files must exist here. They need not if a lock file, or the run
    /// that submitted this Slurm job, has already said what they are.
    pub needs_files: bool,
}

impl ParamChecker<'_> {
    /// Returns how many stages the pipeline names for `input`.
    pub fn input_count(&self, input: &str) -> usize {
        self.declaration.inputs.get(input).map_or(0, Vec::len)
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

    /// Reports an error in `parameter`, which is a key under `with`, or several joined by dots.
    pub fn fail(&mut self, parameter: &str, message: impl Into<String>, hint: impl Into<String>) {
        let with = self.declaration.yaml_path.join("with");
        let yaml_path = parameter.split('.').fold(with, |path, key| path.join(key));
        self.diagnostics.push(yaml_path.value_error(message).hint(hint));
    }

    /// Reports an error in what feeds `input`.
    pub fn fail_input(&mut self, input: &str, message: impl Into<String>, hint: impl Into<String>) {
        let yaml_path = self.declaration.yaml_path.join("inputs").join(input);
        self.diagnostics.push(yaml_path.value_error(message).hint(hint));
    }
}
