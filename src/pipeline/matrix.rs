//! The axes of a `matrix`, and the arms that they make.

use std::rc::Rc;

use indexmap::IndexMap;
use serde_json::Value;

use super::diagnostic::{Diagnostic, YamlPath};
use super::params::{Binding, Origin, Origins};
use super::reference::{Arm, NAME_RULE, Setting, is_name, spells};
use crate::table::cell;

const MOST_IN_A_LABEL: usize = 40;

pub struct Axis {
    pub name: String,
    pub place: YamlPath,
    /// By label.
    pub values: IndexMap<String, Choice>,
}

pub struct Choice {
    binding: Binding,
    shown: Value,
}

impl Axis {
    /// `written` is a list of values, a map of names to values, or one value.
    pub fn read(
        name: &str,
        written: Value,
        place: YamlPath,
        origins: &Origins,
    ) -> Result<Self, Diagnostic> {
        if !is_name(name) {
            return Err(place
                .wrong_key(format!("an axis cannot be called `{name}`"))
                .hint(NAME_RULE));
        }
        let unnamed = |(index, value): (usize, Value)| (place.join(index), None, value);
        let listed: Vec<(YamlPath, Option<String>, Value)> = match written {
            Value::Object(map) => map
                .into_iter()
                .map(|(name, value)| (place.join(&name), Some(name), value))
                .collect(),
            Value::Array(items) => items.into_iter().enumerate().map(unnamed).collect(),
            Value::Null => vec![],
            one => vec![unnamed((0, one))],
        };
        let mut values: IndexMap<String, Choice> = IndexMap::new();
        for (at, given, value) in listed {
            let is_plain = value.is_number() || value.is_boolean();
            let (label, shown) = match given {
                Some(given) => (label(&given.as_str().into()), given.into()),
                None if is_plain => (label(&value), value.clone()),
                None => (label(&value), label(&value).into()),
            };
            let origin: Origin = origins.of(&at);
            if values
                .insert(label.clone(), Choice { binding: Binding { value, origin }, shown })
                .is_some()
            {
                let hint =
                    format!("remove one, or name the values: `{name}: {{first: …, second: …}}`");
                return Err(at
                    .mistake(format!("two arms would be called `{name}={label}`"))
                    .hint(hint));
            }
        }
        if values.is_empty() {
            return Err(place
                .wrong_key(format!("the axis `{name}` has no values"))
                .hint("list them, as in [1, 2]"));
        }
        Ok(Self { name: name.to_owned(), place, values })
    }

    pub fn position(&self, typed: &str) -> Option<usize> {
        self.values
            .get_index_of(typed)
            .or_else(|| self.values.keys().position(|label| spells(typed, label)))
    }

    pub fn is_within(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
            || self.values.iter().all(|(label, own)| {
                other
                    .values
                    .get(label)
                    .is_some_and(|theirs| theirs.binding.value == own.binding.value)
            })
    }
}

/// A value in characters that are safe in a shell, in YAML and in a file's name.
fn label(value: &Value) -> String {
    let spelt = if value.is_null() { "null".into() } else { cell::display(value) };
    // A URL may hold a password or a token, and a label is stored and shown.
    let public = if spelt.contains("://") { "url" } else { &spelt };
    let words = public.split(|c: char| !c.is_alphanumeric() && !"_-+.".contains(c));
    let label = Vec::from_iter(words.filter(|word| !word.is_empty())).join("_");
    if public == spelt && (1..=MOST_IN_A_LABEL).contains(&label.chars().count()) {
        return label;
    }
    let start: String = label.chars().take(MOST_IN_A_LABEL - 16).collect();
    format!("{start}_{}", &blake3::hash(spelt.as_bytes()).to_hex()[..6])
}

/// The axes that one stage fans out along. Its arms are numbered with the last axis changing fastest.
#[derive(Clone, Default)]
pub struct Fan(pub Vec<Rc<Axis>>);

impl Fan {
    pub fn get(&self, name: &str) -> Option<&Rc<Axis>> {
        self.0.iter().find(|axis| axis.name == name)
    }

    pub fn only(&self, keep: impl Fn(&str) -> bool) -> Self {
        Self(self.0.iter().filter(|axis| keep(&axis.name)).cloned().collect())
    }

    pub fn len(&self) -> usize {
        self.0.iter().fold(1, |count, axis| count.saturating_mul(axis.values.len()))
    }

    /// The numbers of the arms that have the value at `position` on each axis for which there is one.
    pub fn select(&self, position: impl Fn(&Axis) -> Option<usize>) -> Vec<usize> {
        self.0.iter().fold(vec![0], |numbers, axis| {
            let count = axis.values.len();
            let taken = position(axis).map_or(0..count, |one| one..one + 1);
            numbers
                .iter()
                .flat_map(|number| taken.clone().map(move |at| number * count + at))
                .collect()
        })
    }

    pub fn arm(&self, number: usize) -> Arm {
        let setting = |(axis, label, choice): (&Axis, &String, &Choice)| Setting {
            axis: axis.name.clone(),
            label: label.clone(),
            shown: choice.shown.clone(),
        };
        Arm(self.choices(number).map(setting).collect())
    }

    pub fn bindings(&self, number: usize) -> Vec<(&str, &Binding)> {
        self.choices(number)
            .map(|(axis, _, choice)| (axis.name.as_str(), &choice.binding))
            .collect()
    }

    fn choices(&self, number: usize) -> impl Iterator<Item = (&Axis, &String, &Choice)> {
        let mut stride = self.len();
        self.0.iter().filter_map(move |axis| {
            stride /= axis.values.len();
            let (label, choice) = axis.values.get_index(number / stride % axis.values.len())?;
            Some((&**axis, label, choice))
        })
    }
}
