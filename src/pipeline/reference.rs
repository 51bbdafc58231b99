//! Names: `STAGE`, `STAGE.OUTPUT`, and either with `@AXIS=VALUE` for arms of a matrix.

use serde_json::Value;

pub const NAME_RULE: &str = "use up to 100 letters, digits, `_` and `-`, and do not start with `-`";

/// Whether a stage, an output or an axis may be called this. Such a name is safe in a path and in a shell.
pub fn is_name(name: &str) -> bool {
    (1..=100).contains(&name.len())
        && !name.starts_with('-')
        && name.chars().all(|c| c.is_alphanumeric() || "_-".contains(c))
}

pub struct Reference<'a> {
    pub stage: &'a str,
    pub output: Option<&'a str>,
    /// Axes, each with the label of one of its values.
    pub fixed: Vec<(&'a str, &'a str)>,
}

impl<'a> Reference<'a> {
    pub fn parse(text: &'a str) -> Self {
        let mut parts = text.split('@');
        let head = parts.next().unwrap_or_default();
        let (stage, output) =
            head.split_once('.').map_or((head, None), |(stage, output)| (stage, Some(output)));
        let fixed = parts.map(|part| part.split_once('=').unwrap_or((part, ""))).collect();
        Self { stage, output, fixed }
    }
}

/// So that `lr=1e-3` finds the arm `lr=0.001`.
pub fn spells(typed: &str, label: &str) -> bool {
    let number = |text: &str| text.parse::<f64>().ok().filter(|number| number.abs() < 1e15);
    typed == label || number(typed).is_some_and(|typed| number(label) == Some(typed))
}

/// One value of one axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    pub axis: String,
    /// As it stands in a name.
    pub label: String,
    /// As it stands in a table: a number or a boolean as it is, and otherwise the label or the given name.
    pub shown: Value,
}

/// A value for each of some axes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Arm(pub Vec<Setting>);

impl Arm {
    pub fn get(&self, axis: &str) -> Option<&Setting> {
        self.0.iter().find(|setting| setting.axis == axis)
    }

    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|setting| keep(&setting.axis)).cloned().collect())
    }

    /// Such as `lr=0.001`, for each axis.
    pub fn parts(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|Setting { axis, label, .. }| format!("{axis}={label}"))
    }

    pub fn columns(&self) -> impl Iterator<Item = (String, Value)> {
        self.0.iter().map(|setting| (setting.axis.clone(), setting.shown.clone()))
    }
}

/// What follows a stage's name.
impl std::fmt::Display for Arm {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        self.parts().try_for_each(|part| write!(out, "@{part}"))
    }
}
