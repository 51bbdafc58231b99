//! Defines diagnostics, which describe an error in a pipeline, and the spans that they point at.

use std::fmt;

/// The keys and list indices that lead from the root of a YAML file to a value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct YamlPath(pub Vec<String>);

impl YamlPath {
    pub fn root() -> Self {
        Self::default()
    }

    pub fn join(&self, segment: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([segment.to_string()]).collect())
    }

    pub fn starts_with(&self, prefix: &Self) -> bool {
        self.0.starts_with(&prefix.0)
    }

    /// Returns how a message names the value here: by its key, or by the key of its list.
    pub fn subject(&self) -> String {
        match self.0.as_slice() {
            [.., list, index] if index.parse::<usize>().is_ok() => format!("an item of `{list}`"),
            [.., key] => format!("`{key}`"),
            [] => "the file".to_owned(),
        }
    }

    /// Returns a diagnostic that points at the value at this path.
    pub fn value_error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Value(self.clone()), message: message.into(), hint: None }
    }

    /// Returns a diagnostic that points at the last key of this path.
    pub fn key_error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Key(self.clone()), message: message.into(), hint: None }
    }
}

impl fmt::Display for YamlPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.join("."))
    }
}

/// What a diagnostic points at. `locate` turns it into a range of bytes when it is displayed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Span {
    /// The last key of the path.
    Key(YamlPath),
    /// The value at the path.
    Value(YamlPath),
    /// A line and a column, both counted from 1. Only errors in parsing the YAML have one.
    Position(usize, usize),
    /// The `--set` with this text.
    Argument(String),
}

/// An error in a pipeline file or in a `--set`, which is found before anything runs.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Diagnostic {
    pub span: Span,
    pub message: String,
    /// How to fix the error. It is displayed as a `help:` line.
    pub hint: Option<String>,
}

impl Diagnostic {
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}
