//! A pipeline's `params`, and putting them and the axes of a matrix in place of `${name}`.

use std::cell::Cell;

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::diagnostic::{Diagnostic, YamlPath};
use super::graph::Graph;
use super::overrides::Override;
use crate::table::cell;
use crate::text::{quoted, suggest};

/// Bytes that substitution may add to one file: parameters built on parameters can double each time.
const MOST_BYTES: usize = 64 << 20;

/// Where a value was written. That decides what a path is relative to, and where a mistake is shown.
#[derive(Clone)]
pub enum Origin {
    Argument(String),
    File(YamlPath),
}

/// The places whose value, or the start of it, was written elsewhere.
#[derive(Default)]
pub struct Origins(pub Vec<(YamlPath, Origin)>);

impl Origins {
    pub fn of(&self, place: &YamlPath) -> Origin {
        let found = self.0.iter().rfind(|(above, _)| place.0.starts_with(&above.0));
        found.map_or_else(|| Origin::File(place.clone()), |(_, origin)| origin.clone())
    }
}

pub struct Binding {
    pub value: Value,
    pub origin: Origin,
}

#[derive(Default)]
pub struct Params {
    values: IndexMap<String, Binding>,
    added_bytes: Cell<usize>,
}

/// The names that one stage can use. An axis hides a parameter of the same name.
pub struct Scope<'a> {
    params: &'a Params,
    axes: Vec<(&'a str, &'a Binding)>,
    pub origins: Origins,
}

/// The names in every `${name}` within `value`.
pub fn mentions(value: &Value) -> Vec<&str> {
    match value {
        Value::String(text) => text
            .match_indices("${")
            .filter(|(start, _)| !text[..*start].ends_with('$'))
            .filter_map(|(start, _)| {
                Some(
                    text[start + 2..].split_inclusive(['}', '{']).next()?.strip_suffix('}')?.trim(),
                )
            })
            .collect(),
        Value::Array(items) => items.iter().flat_map(mentions).collect(),
        Value::Object(map) => map.values().flat_map(mentions).collect(),
        _ => vec![],
    }
}

impl Params {
    /// Parameters may use one another, in any order.
    pub fn new(
        declared: Map<String, Value>,
        overrides: &[Override],
        mistakes: &mut Vec<Diagnostic>,
    ) -> Self {
        let declared: IndexMap<String, Value> = declared.into_iter().collect();
        let place = |index: usize| YamlPath::default().join("params").join(&declared.keys()[index]);
        let uses = declared.values().enumerate().flat_map(|(index, value)| {
            let declared = &declared;
            mentions(value)
                .into_iter()
                .filter_map(move |name| Some((index, declared.get_index_of(name)?)))
        });
        let graph = Graph::new(declared.len(), uses);
        for cycle in graph.cycles() {
            let names = quoted(cycle.iter().map(|&index| declared.keys()[index].clone()));
            mistakes.push(
                place(cycle[0])
                    .mistake(format!("the parameters form a cycle: {names}"))
                    .hint("a parameter cannot be built on itself; give one of them a plain value"),
            );
        }
        let written = declared.iter().enumerate().map(|(index, (name, value))| {
            (name.clone(), Binding { value: value.clone(), origin: Origin::File(place(index)) })
        });
        let mut params = Self { values: written.collect(), ..Self::default() };
        for index in graph.order(0..declared.len()) {
            let mut value = declared[index].clone();
            params.values[index] = Override::binding(overrides, &declared.keys()[index])
                .unwrap_or_else(|| {
                    let mut scope = params.scope(vec![]);
                    scope.substitute(&mut value, &place(index), mistakes);
                    Binding { value, origin: scope.origins.of(&place(index)) }
                });
        }
        params
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn scope<'a>(&'a self, axes: Vec<(&'a str, &'a Binding)>) -> Scope<'a> {
        Scope { params: self, axes, origins: Origins::default() }
    }

    /// Counts what an expansion at `place` adds.
    pub fn spend(&self, bytes: usize, place: &YamlPath) -> Result<(), Diagnostic> {
        self.added_bytes.set(self.added_bytes.get().saturating_add(bytes));
        match self.added_bytes.get() {
            ..=MOST_BYTES => Ok(()),
            _ => Err(place.mistake("the parameters and matrices expand to more than 64 MB")),
        }
    }
}

impl<'a> Scope<'a> {
    pub fn substitute(
        &mut self,
        value: &mut Value,
        place: &YamlPath,
        mistakes: &mut Vec<Diagnostic>,
    ) {
        match value {
            Value::String(text) if text.contains("${") => match self.expand(text, place) {
                Ok(expanded) => *value = expanded,
                Err(mistake) => mistakes.push(mistake),
            },
            Value::Array(items) => items
                .iter_mut()
                .enumerate()
                .for_each(|(index, item)| self.substitute(item, &place.join(index), mistakes)),
            Value::Object(map) => map
                .iter_mut()
                .for_each(|(key, item)| self.substitute(item, &place.join(key), mistakes)),
            _ => {}
        }
    }

    fn find(&self, name: &str, place: &YamlPath) -> Result<&'a Binding, Diagnostic> {
        let axis = self.axes.iter().find(|(axis, _)| *axis == name).map(|(_, binding)| *binding);
        axis.or(self.params.values.get(name)).ok_or_else(|| {
            let known =
                Vec::from_iter(self.axes.iter().map(|(axis, _)| *axis).chain(self.params.names()));
            let hint = match known.is_empty() {
                true => "declare it under `params`, or write `$${` for a literal `${`".to_owned(),
                false => suggest(name, known),
            };
            place.mistake(format!("there is no parameter `{name}`")).hint(hint)
        })
    }

    fn expand(&mut self, text: &str, place: &YamlPath) -> Result<Value, Diagnostic> {
        let (mut expanded, mut rest) = (String::new(), text);
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                rest = after;
                continue;
            }
            let (name, after) = after.split_once('}').ok_or_else(|| {
                place.mistake("`${` is never closed").hint("write `$${` for a literal `${`")
            })?;
            let Binding { value, origin } = self.find(name.trim(), place)?;
            self.params.spend(0, place)?;
            let spelt = cell::display(value);
            self.params.spend(spelt.len(), place)?;
            if rest.len() == text.len() && before.is_empty() {
                self.origins.0.push((place.clone(), origin.clone()));
                if after.is_empty() {
                    return Ok(value.clone());
                }
            }
            if value.is_null() || value.is_array() || value.is_object() {
                let hint = "only text, numbers and booleans can be part of a longer text";
                return Err(place
                    .mistake(format!("`{name}` is {value}, which cannot be spliced in"))
                    .hint(hint));
            }
            expanded.push_str(&spelt);
            rest = after;
        }
        Ok((expanded + rest).into())
    }
}
