//! An operator's signature: its name, its version, and the kinds of its inputs and outputs.

use std::borrow::Cow;

/// What is known of an operator before it has parameters.
pub struct OperatorSpec {
    pub name: &'static str,
    /// The version is part of the key. Raise it whenever the same parameters and inputs would give
    /// another result, or a default changes, and then past that of any `Operator::correction`.
    pub version: u32,
    pub inputs: Vec<InputPort>,
    /// The first output is the main one, which a bare stage name refers to.
    pub outputs: Vec<OutputPort>,
    /// Whether one stage takes all the matrix arms of its inputs at once. The operator can then see
    /// their names, so those are part of the key.
    pub gathers: bool,
}

impl OperatorSpec {
    pub fn new(
        name: &'static str,
        inputs: impl Into<Vec<InputPort>>,
        outputs: impl Into<Vec<OutputPort>>,
    ) -> Self {
        Self { name, version: 1, inputs: inputs.into(), outputs: outputs.into(), gathers: false }
    }
}

/// The type of what flows between stages, such as `table` or `model`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ArtifactKind(pub &'static str);

impl ArtifactKind {
    pub const TABLE: Self = Self("table");
    /// The placeholder kind of an output that forwards what the operator's first input received.
    pub const AS_GIVEN: Self = Self("the kind of the first input");

    /// Declares a required input of this kind.
    pub const fn input(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: InputArity::One }
    }

    /// Declares an optional input of this kind.
    pub const fn optional(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: InputArity::Optional }
    }

    /// Declares an input that takes a list of this kind.
    pub const fn list(self, name: &'static str) -> InputPort {
        InputPort { name, kind: self, other_kinds: &[], arity: InputArity::List }
    }

    /// Declares an output of this kind.
    pub fn output(self, name: impl Into<Cow<'static, str>>) -> OutputPort {
        OutputPort { name: name.into(), kind: self, is_summary: false }
    }
}

/// How many stages a pipeline may name for one input.
#[derive(Clone, Copy, PartialEq)]
pub enum InputArity {
    One,
    /// The input takes no stage or one.
    Optional,
    /// The input takes one stage or more.
    List,
}

/// An input that an operator declares.
#[derive(Clone, Copy)]
pub struct InputPort {
    pub name: &'static str,
    pub kind: ArtifactKind,
    /// The kinds that are accepted besides `kind`.
    pub other_kinds: &'static [ArtifactKind],
    pub arity: InputArity,
}

impl InputPort {
    /// Makes the input accept `other_kinds` as well.
    pub const fn or(self, other_kinds: &'static [ArtifactKind]) -> Self {
        Self { other_kinds, ..self }
    }

    pub fn accepts(&self, kind: ArtifactKind) -> bool {
        self.kind == kind || self.other_kinds.contains(&kind)
    }

    /// Lists the accepted kinds in words, such as `model or remote model`.
    pub fn describe_kinds(&self) -> String {
        let names: Vec<&str> =
            [self.kind].iter().chain(self.other_kinds).map(|kind| kind.0).collect();
        names.join(" or ")
    }
}

/// An output that an operator declares.
#[derive(Clone)]
pub struct OutputPort {
    pub name: Cow<'static, str>,
    pub kind: ArtifactKind,
    /// Whether the output is a short table that is worth printing at the end of a run.
    pub is_summary: bool,
}
