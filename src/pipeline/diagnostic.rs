//! Something wrong in a pipeline file, and the place in its YAML where it is.

use std::fmt;

/// The keys and list positions that lead from the top of the file to a value.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct YamlPath(pub Vec<String>);

impl YamlPath {
    pub fn join(&self, step: impl ToString) -> Self {
        Self(self.0.iter().cloned().chain([step.to_string()]).collect())
    }

    /// What a message calls the value here: its key, or the key of the list that it is in.
    pub fn subject(&self) -> String {
        match self.0.as_slice() {
            [.., list, index] if index.parse::<usize>().is_ok() => format!("an item of `{list}`"),
            [.., key] => format!("`{key}`"),
            [] => "the file".to_owned(),
        }
    }

    pub fn mistake(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Value(self.clone()), message: message.into(), hint: None }
    }

    /// A mistake in the key, as opposed to its value.
    pub fn wrong_key(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Key(self.clone()), message: message.into(), hint: None }
    }
}

impl fmt::Display for YamlPath {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.join("."))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Span {
    Key(YamlPath),
    Value(YamlPath),
    /// A line and a column, counted from 1.
    Position(usize, usize),
    /// The text of a `--set`.
    Argument(String),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Diagnostic {
    pub span: Span,
    pub message: String,
    pub hint: Option<String>,
}

impl Diagnostic {
    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }
}
