//! `--set NAME=VALUE` and `--set STAGE.KEY.KEY=VALUE`.

use std::str::FromStr;

use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, Span};
use super::params::{Binding, Origin};
use super::yaml;

#[derive(Clone, Debug)]
pub struct Override {
    /// As it was typed.
    pub text: String,
    /// A parameter, or a stage and the keys under its `with`.
    pub path: Vec<String>,
    pub value: Value,
}

impl FromStr for Override {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, value) =
            text.split_once('=').ok_or("write NAME=VALUE, such as lr=1e-3 or sft.lora.rank=16")?;
        let path: Vec<String> = name.trim().split('.').map(str::to_owned).collect();
        if path.len() > 32 || path.iter().any(String::is_empty) {
            return Err(format!("`{name}` is neither a parameter's name nor STAGE.KEY"));
        }
        let value = yaml::parse(value).map_err(|mistake| {
            format!("the value is not YAML ({}); for text, write {name}='\"…\"'", mistake.message)
        })?;
        Ok(Self { text: text.to_owned(), path, value })
    }
}

impl Override {
    /// What the last `--set NAME=…` gives, if there is one.
    pub(super) fn binding(all: &[Self], name: &str) -> Option<Binding> {
        let set = all.iter().rfind(|set| set.path == [name])?;
        Some(Binding { value: set.value.clone(), origin: Origin::Argument(set.text.clone()) })
    }

    pub fn with_value(&self, value: Value) -> Self {
        let text = if value == self.value {
            self.text.clone()
        } else {
            format!("{}={value}", self.path.join("."))
        };
        Self { text, value, path: self.path.clone() }
    }

    pub fn mistake(&self, message: impl Into<String>) -> Diagnostic {
        Diagnostic { span: Span::Argument(self.text.clone()), message: message.into(), hint: None }
    }

    /// Sets the value under a stage's `with`, making maps on the way where there are none.
    pub fn apply(&self, with: &mut Value) -> Result<(), Diagnostic> {
        let target = self.path[1..].iter().try_fold(with, |value, step| match value {
            Value::Array(items) => {
                let last = items.len().saturating_sub(1);
                let item = step.parse().ok().and_then(|index: usize| items.get_mut(index));
                item.ok_or_else(|| {
                    self.mistake(format!("`{step}` is not a position in this list"))
                        .hint(format!("use 0 to {last}, or set the whole list"))
                })
            }
            other => {
                if !other.is_object() {
                    *other = Map::new().into();
                }
                Ok(&mut other[step])
            }
        })?;
        *target = self.value.clone();
        Ok(())
    }
}
