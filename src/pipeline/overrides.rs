//! Parses and applies `--set NAME=VALUE` and `--set STAGE.KEY.KEY=VALUE`.

use std::str::FromStr;

use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, Span};
use super::origin::{ParamBinding, ValueOrigin};
use super::yaml;

const MAX_PATH_SEGMENTS: usize = 32;

/// One `--set` argument, which replaces a parameter, an axis, or a value under a stage's `with`.
#[derive(Clone, Debug)]
pub struct Override {
    /// The argument as the user typed it.
    pub text: String,
    /// The name of a parameter or an axis, or the name of a stage followed by keys under its
    /// `with`. It is never empty.
    pub path: Vec<String>,
    pub value: Value,
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) =
            text.split_once('=').ok_or("write NAME=VALUE, such as lr=1e-3 or sft.lora.rank=16")?;
        let path: Vec<String> = name.trim().split('.').map(str::to_owned).collect();
        if path.len() > MAX_PATH_SEGMENTS || path.iter().any(String::is_empty) {
            return Err(format!("`{name}` is neither a parameter's name nor STAGE.KEY"));
        }
        let value = yaml::parse(value).map_err(|Diagnostic { message, .. }| {
            format!("the value is not YAML ({message}); for text, write {name}='\"…\"'")
        })?;
        Ok(Self { text: text.to_owned(), path, value })
    }
}

impl Override {
    /// Returns the value that the last `--set NAME=…` gives to `name`, if there is one.
    pub(super) fn last_binding(overrides: &[Self], name: &str) -> Option<ParamBinding> {
        let set = overrides.iter().rfind(|set| set.path == [name])?;
        let origin = ValueOrigin::Argument(set.text.clone());
        Some(ParamBinding { value: set.value.clone(), origin })
    }

    /// Returns whether this has the form `STAGE.KEY=VALUE`, and not `NAME=VALUE`.
    pub(super) fn targets_stage(&self) -> bool {
        self.path.len() > 1
    }

    /// Returns the keys that lead from the stage's `with` to the value that is set.
    pub(super) fn keys_under_with(&self) -> &[String] {
        &self.path[1..]
    }

    /// Returns an override of the same target with another value, and with its text to match.
    pub fn with_value(&self, value: Value) -> Self {
        let text = if value == self.value {
            self.text.clone()
        } else {
            format!("{}={value}", self.path.join("."))
        };
        Self { text, value, path: self.path.clone() }
    }

    /// Returns a diagnostic that points at this argument.
    pub(super) fn error(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Argument(self.text.clone()), message: message.into(), hint: None }
    }

    /// Sets the value under a stage's `with`, and creates any maps that are missing on the way.
    pub(super) fn apply(&self, with: &mut Value) -> Result<(), Diagnostic> {
        let mut target = with;
        for key in self.keys_under_with() {
            target = match target {
                Value::Array(items) => self.list_item(items, key)?,
                other => {
                    if !other.is_object() {
                        *other = Map::new().into();
                    }
                    &mut other[key]
                }
            };
        }
        *target = self.value.clone();
        Ok(())
    }

    /// Returns the item whose index is `key`.
    fn list_item<'a>(
        &self,
        items: &'a mut [Value],
        key: &str,
    ) -> Result<&'a mut Value, Diagnostic> {
        let last_index = items.len().saturating_sub(1);
        let item = key.parse().ok().and_then(|index: usize| items.get_mut(index));
        item.ok_or_else(|| {
            self.error(format!("`{key}` is not a position in this list"))
                .hint(format!("use 0 to {last_index}, or set the whole list"))
        })
    }
}
