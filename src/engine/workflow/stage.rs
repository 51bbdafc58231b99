//! One stage of a workflow, after it has been checked against its operator.

use serde_json::Value;

use crate::engine::operator::{
    Correction, InputEdge, InputEdges, Operator, OutputPort, RegisteredOperator,
};
use crate::engine::outcome::{StageOutcome, StageStatus};
use crate::engine::secrets::hide_secrets;
use crate::pipeline::Stage;
use crate::store::Hash;
use crate::text::{quoted, suggest};

/// A stage whose parameters are valid, and whose inputs are fed by outputs of the right kinds. Each
/// arm of a matrix is a stage of its own.
pub struct ResolvedStage {
    /// The full name, which includes the matrix arm, as in `sft@lr=0.001`.
    pub name: String,
    /// The stage as the pipeline declares it.
    pub declaration: Stage,
    pub definition: &'static RegisteredOperator,
    pub operator: Box<dyn Operator>,
    /// The operator's parameters, with every default filled in.
    pub parameters: Value,
    pub outputs: Vec<OutputPort>,
    pub inputs: InputEdges,
}

/// Why a reference to a stage's output is wrong, and how to correct it.
pub struct ReferenceError {
    pub message: String,
    pub hint: String,
}

impl ResolvedStage {
    /// Returns the edges that feed any of the stage's inputs.
    pub fn input_edges(&self) -> impl Iterator<Item = &InputEdge> {
        self.inputs.values().flatten()
    }

    /// Returns the output called `name`, or else the main one.
    pub fn output(&self, name: Option<&str>) -> Result<&OutputPort, ReferenceError> {
        find_output(&self.declaration.name, self.definition, &self.outputs, name)
    }

    /// Returns the parameters without their secrets, so that they may be stored or shown to others.
    pub fn public_parameters(&self) -> Value {
        let mut parameters = self.parameters.clone();
        hide_secrets(&mut parameters);
        parameters
    }

    /// Returns the version of the operator that the stage's key holds, unless `correction` applies.
    pub fn version(&self) -> u32 {
        let unchanged_since = self.operator.unchanged_since(&|input| self.is_connected(input));
        unchanged_since.unwrap_or(self.definition.spec.version)
    }

    pub(in crate::engine) fn correction(&self) -> Option<Correction> {
        self.operator.correction(&|input| self.is_connected(input))
    }

    fn is_connected(&self, input: &str) -> bool {
        self.inputs.get(input).is_some_and(|edges| !edges.is_empty())
    }

    /// Returns the stage's `RegisteredOperator::location_hash`.
    pub(in crate::engine) fn location_hash(&self) -> Hash {
        self.definition.location_hash(&self.parameters, &self.operator.commands())
    }

    /// Returns the stage's seed, if its operator uses one.
    pub(in crate::engine) fn seed(&self) -> Option<u64> {
        self.operator.uses_seed().then_some(self.declaration.seed)
    }

    /// Creates an outcome of this stage that has no key and no result.
    pub(in crate::engine) fn outcome(
        &self,
        status: StageStatus,
        reason: impl Into<String>,
    ) -> StageOutcome {
        StageOutcome::new(self.name.clone(), self.definition.spec.name, status, reason.into())
    }
}

/// Finds the output called `name` among the `outputs` of `stage`, or else the main one.
pub fn find_output<'a>(
    stage: &str,
    definition: &RegisteredOperator,
    outputs: &'a [OutputPort],
    name: Option<&str>,
) -> Result<&'a OutputPort, ReferenceError> {
    let names = outputs.iter().map(|output| &output.name);
    let main = definition.spec.outputs.first().map(|main| &*main.name);
    let Some(name) = name.or(main) else {
        let choices = quoted(names.map(|name| format!("{stage}.{name}")));
        return Err(ReferenceError {
            message: format!("`{stage}` has no main output"),
            hint: format!("name one of {choices}"),
        });
    };
    outputs.iter().find(|output| output.name == name).ok_or_else(|| ReferenceError {
        message: format!("`{stage}` has no output `{name}`"),
        hint: suggest(name, names),
    })
}
