//! Reads the axes of a `matrix`, and enumerates the arms that they make.

use std::rc::Rc;

use indexmap::IndexMap;
use serde_json::Value;

use super::diagnostic::{Diagnostic, YamlPath};
use super::origin::{OriginMap, ParamBinding};
use super::reference::{Arm, AxisSetting, NAME_RULE, is_valid_name, matches_label};
use crate::table::cell;

const MAX_LABEL_CHARS: usize = 40;
/// How much of a label is kept in front of its hash, when it needs one.
const HASHED_LABEL_CHARS: usize = 24;

/// One axis of a `matrix`, such as `lr: [1e-4, 1e-3]`. It has at least one value.
pub struct MatrixAxis {
    pub name: String,
    pub yaml_path: YamlPath,
    /// The values by label. A label is what follows `AXIS=` in the name of an arm.
    pub values: IndexMap<String, AxisValue>,
}

/// One of the values of an axis.
pub struct AxisValue {
    /// What `${axis}` stands for in an arm that has this value.
    binding: ParamBinding,
    /// How the value appears in a table of results.
    cell: Value,
}

impl MatrixAxis {
    /// Reads an axis from a list of values, a map from names to values, or a single value.
    pub fn read(
        name: &str,
        values: Value,
        yaml_path: YamlPath,
        origins: &OriginMap,
    ) -> Result<Self, Diagnostic> {
        if !is_valid_name(name) {
            let message = format!("an axis cannot be called `{name}`");
            return Err(yaml_path.key_error(message).hint(NAME_RULE));
        }
        let entries: Vec<(Option<String>, Value)> = match values {
            Value::Object(map) => map.into_iter().map(|(key, value)| (Some(key), value)).collect(),
            Value::Array(items) => items.into_iter().map(|value| (None, value)).collect(),
            Value::Null => vec![],
            single => vec![(None, single)],
        };
        let mut values: IndexMap<String, AxisValue> = IndexMap::new();
        for (index, (given_name, value)) in entries.into_iter().enumerate() {
            let value_path =
                yaml_path.join(given_name.clone().unwrap_or_else(|| index.to_string()));
            let given_name = given_name.map(Value::String);
            let label = label_for(given_name.as_ref().unwrap_or(&value));
            let cell = match given_name {
                Some(given_name) => given_name,
                None if value.is_number() || value.is_boolean() => value.clone(),
                None => label.clone().into(),
            };
            if values.contains_key(&label) {
                let message = format!("two arms would be called `{name}={label}`");
                let hint =
                    format!("remove one, or name the values: `{name}: {{first: …, second: …}}`");
                return Err(value_path.value_error(message).hint(hint));
            }
            let binding = ParamBinding { value, origin: origins.origin_of(&value_path) };
            values.insert(label, AxisValue { binding, cell });
        }
        if values.is_empty() {
            let message = format!("the axis `{name}` has no values");
            return Err(yaml_path.key_error(message).hint("list them, as in [1, 2]"));
        }
        Ok(Self { name: name.to_owned(), yaml_path, values })
    }

    /// Returns the index of the value that a user means by `text`. An exact label wins over
    /// another spelling of the same number.
    pub fn index_of(&self, text: &str) -> Option<usize> {
        let exact = self.values.get_index_of(text);
        exact.or_else(|| self.values.keys().position(|label| matches_label(text, label)))
    }

    /// Returns whether `other` has every value of this axis, under the same label.
    pub fn is_subset_of(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.values.iter().all(|(label, own)| {
                let theirs = other.values.get(label);
                theirs.is_some_and(|theirs| theirs.binding.value == own.binding.value)
            })
    }
}

/// Spells a value in characters that are safe in a shell, in YAML and in a file name. A label that
/// would be empty, too long or a URL ends in a hash of the value.
fn label_for(value: &Value) -> String {
    let text = if value.is_null() { "null".into() } else { cell::display(value) };
    // A URL may hold a password or a token, and labels are stored and displayed.
    let redacted = if text.contains("://") { "url" } else { &text };
    let words: Vec<&str> = redacted
        .split(|c: char| !c.is_alphanumeric() && !"_-+.".contains(c))
        .filter(|word| !word.is_empty())
        .collect();
    let label = words.join("_");
    if redacted == text && (1..=MAX_LABEL_CHARS).contains(&label.chars().count()) {
        return label;
    }
    let prefix: String = label.chars().take(HASHED_LABEL_CHARS).collect();
    format!("{prefix}_{}", &blake3::hash(text.as_bytes()).to_hex()[..6])
}

/// The Cartesian product of a stage's axes, whose elements are its arms.
///
/// Arms are indexed in row-major order, so the last axis changes fastest. A grid without axes has
/// one arm.
#[derive(Clone, Default)]
pub struct ArmGrid {
    pub axes: Vec<Rc<MatrixAxis>>,
}

/// The value that an arm has on one axis.
struct ArmCoordinate<'a> {
    axis: &'a str,
    label: &'a str,
    value: &'a AxisValue,
}

impl ArmGrid {
    pub fn axis(&self, name: &str) -> Option<&Rc<MatrixAxis>> {
        self.axes.iter().find(|axis| axis.name == name)
    }

    pub fn filter_axes(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self { axes: self.axes.iter().filter(|axis| keep(&axis.name)).cloned().collect() }
    }

    pub fn arm_count(&self) -> usize {
        self.axes.iter().fold(1, |count, axis| count.saturating_mul(axis.values.len()))
    }

    /// Returns the indices of the arms in a slice of the grid. For each axis, `value_index` gives
    /// the one value to keep, or `None` to keep all of them.
    pub fn select_arms(&self, value_index: impl Fn(&MatrixAxis) -> Option<usize>) -> Vec<usize> {
        let mut arm_indices = vec![0];
        for axis in &self.axes {
            let count = axis.values.len();
            let kept = value_index(axis).map_or(0..count, |index| index..index + 1);
            arm_indices = arm_indices
                .iter()
                .flat_map(|outer| kept.clone().map(move |inner| outer * count + inner))
                .collect();
        }
        arm_indices
    }

    pub fn arm(&self, arm_index: usize) -> Arm {
        let settings = self.coordinates(arm_index).map(|coordinate| AxisSetting {
            axis: coordinate.axis.to_owned(),
            label: coordinate.label.to_owned(),
            cell: coordinate.value.cell.clone(),
        });
        Arm(settings.collect())
    }

    /// Returns each axis name with the value that it stands for in one arm.
    pub fn bindings(&self, arm_index: usize) -> Vec<(&str, &ParamBinding)> {
        let coordinates = self.coordinates(arm_index);
        coordinates.map(|coordinate| (coordinate.axis, &coordinate.value.binding)).collect()
    }

    fn coordinates(&self, arm_index: usize) -> impl Iterator<Item = ArmCoordinate<'_>> {
        let mut stride = self.arm_count();
        self.axes.iter().filter_map(move |axis| {
            stride /= axis.values.len();
            let (label, value) = axis.values.get_index(arm_index / stride % axis.values.len())?;
            Some(ArmCoordinate { axis: &axis.name, label, value })
        })
    }
}
