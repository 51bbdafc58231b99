//! Defines how stages, outputs and arms are named, and parses references to them.

use serde_json::Value;

/// The hint for a name that `is_valid_name` refuses.
pub const NAME_RULE: &str = "use up to 100 letters, digits, `_` and `-`, and do not start with `-`";

/// Returns whether a stage, an output or an axis may have this name, which makes it safe in a path
/// and in a shell.
pub fn is_valid_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && !name.starts_with('-')
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

/// The parts of a reference of the form `STAGE[.OUTPUT][@AXIS=VALUE]…`. They are not yet checked
/// against any pipeline.
pub struct StageRef<'a> {
    pub stage: &'a str,
    pub output: Option<&'a str>,
    /// The axis and the value of each `@AXIS=VALUE`.
    pub fixed: Vec<(&'a str, &'a str)>,
}

impl<'a> StageRef<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut parts = text.split('@');
        let head = parts.next().unwrap_or_default();
        let fixed = parts.map(|part| part.split_once('=').unwrap_or((part, ""))).collect();
        match head.split_once('.') {
            Some((stage, output)) => Self { stage, output: Some(output), fixed },
            None => Self { stage: head, output: None, fixed },
        }
    }
}

/// Returns whether `text` is `label` or another spelling of the same number, so that `lr=1e-3`
/// finds the arm `lr=0.001`.
pub fn matches_label(text: &str, label: &str) -> bool {
    // Larger integers are compared as text, since two of them may round to the same `f64`.
    let as_number = |text: &str| text.parse::<f64>().ok().filter(|number| number.abs() < 1e15);
    text == label || as_number(text).is_some_and(|number| as_number(label) == Some(number))
}

/// The value that an arm has on one axis, such as `lr=0.001`.
#[derive(Clone, Debug, PartialEq)]
pub struct AxisSetting {
    pub axis: String,
    /// The value as it appears in the name of the arm.
    pub label: String,
    /// The value as it appears in a table. That is its given name if it has one. Otherwise a number
    /// or a boolean keeps its type, and anything else is its label.
    pub cell: Value,
}

/// One combination of matrix values, with one setting for each axis. It is empty for a stage
/// without axes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arm(pub Vec<AxisSetting>);

impl Arm {
    pub fn get(&self, axis: &str) -> Option<&AxisSetting> {
        self.0.iter().find(|setting| setting.axis == axis)
    }

    /// Returns the settings of the axes whose names pass `keep`.
    pub fn filter_axes(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|setting| keep(&setting.axis)).cloned().collect())
    }

    /// Returns a text such as `lr=0.001` for each axis.
    pub fn assignments(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|AxisSetting { axis, label, .. }| format!("{axis}={label}"))
    }

    /// Returns a column name and a cell for each axis, which identify the arm in a row of a table.
    pub fn columns(&self) -> impl Iterator<Item = (String, Value)> {
        self.0.iter().map(|setting| (setting.axis.clone(), setting.cell.clone()))
    }
}

/// Writes the suffix that follows the stage's name in a full name, such as `@lr=0.001@seed=1`.
impl std::fmt::Display for Arm {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.assignments().try_for_each(|part| write!(out, "@{part}"))
    }
}
