//! Tracks where a value was written, when substitution or `--set` has put it somewhere else.

use serde_json::Value;

use super::diagnostic::YamlPath;

/// Where a value was written. It decides what a relative path starts from, and where a diagnostic
/// about the value points.
#[derive(Clone)]
pub enum ValueOrigin {
    /// The value was given by the `--set` with this text.
    Argument(String),
    /// The value was written at this path in a pipeline file.
    File(YamlPath),
}

/// The value that a `${name}` stands for, with its origin.
pub struct ParamBinding {
    pub value: Value,
    pub origin: ValueOrigin,
}

/// The origins of the values that were written somewhere other than where they now are.
///
/// An entry covers everything below its path, and a later entry wins over an earlier one. A text
/// that starts with `${name}` has the origin of that parameter.
#[derive(Default)]
pub struct OriginMap(Vec<(YamlPath, ValueOrigin)>);

impl OriginMap {
    pub fn insert(&mut self, path: YamlPath, origin: ValueOrigin) {
        self.0.push((path, origin));
    }

    pub fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// Returns the origin of the value at `path`, which is `path` itself if no entry covers it.
    pub fn origin_of(&self, path: &YamlPath) -> ValueOrigin {
        match self.0.iter().rfind(|(prefix, _)| path.starts_with(prefix)) {
            Some((_, origin)) => origin.clone(),
            None => ValueOrigin::File(path.clone()),
        }
    }

    /// Returns each path whose value comes from a `--set`, with the text of that argument.
    pub fn set_arguments(&self) -> impl DoubleEndedIterator<Item = (&YamlPath, &str)> {
        self.0.iter().filter_map(|(path, origin)| match origin {
            ValueOrigin::Argument(text) => Some((path, text.as_str())),
            ValueOrigin::File(_) => None,
        })
    }
}
