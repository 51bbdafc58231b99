//! A pipeline's `params`, and putting them in place of `${name}`.

use indexmap::IndexMap;
use serde_json::{Map, Value};

use super::mistake::{Mistake, Place};
use super::overrides::Override;
use crate::table::cell;
use crate::text::suggest;

/// Bytes that substitution may add to one file: parameters built on parameters can double each time.
const MOST_BYTES: usize = 64 << 20;

#[derive(Default)]
pub struct Params<'a> {
    values: IndexMap<String, (Value, Option<&'a Override>)>,
    added_bytes: usize,
    /// The places whose value, or the start of it, came from a `--set`, with that argument.
    pub set: Vec<(Place, String)>,
}

impl<'a> Params<'a> {
    /// A parameter may use those above it.
    pub fn new(
        declared: Map<String, Value>,
        overrides: &'a [Override],
        mistakes: &mut Vec<Mistake>,
    ) -> Self {
        let mut params = Self::default();
        for (name, mut value) in declared {
            let own = overrides.iter().rfind(|set| set.path == [name.as_str()]);
            let inherited = match own {
                Some(set) => {
                    value = set.value.clone();
                    None
                }
                None => params.substitute(
                    &mut value,
                    &Place::default().join("params").join(&name),
                    mistakes,
                ),
            };
            params.values.insert(name, (value, own.or(inherited)));
        }
        params
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.values.keys()
    }

    /// Returns the `--set` that a text now starts with, if there is one.
    pub fn substitute(
        &mut self,
        value: &mut Value,
        place: &Place,
        mistakes: &mut Vec<Mistake>,
    ) -> Option<&'a Override> {
        let children: Vec<(String, &mut Value)> = match value {
            Value::String(text) if text.contains("${") => {
                let (expanded, set) =
                    self.expand(text, place).map_err(|mistake| mistakes.push(mistake)).ok()?;
                *value = expanded;
                self.set.extend(set.map(|set| (place.clone(), set.text.clone())));
                return set;
            }
            Value::Array(items) => items
                .iter_mut()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item))
                .collect(),
            Value::Object(map) => map.iter_mut().map(|(key, item)| (key.clone(), item)).collect(),
            _ => vec![],
        };
        for (step, child) in children {
            self.substitute(child, &place.join(step), mistakes);
        }
        None
    }

    fn expand(
        &mut self,
        text: &str,
        place: &Place,
    ) -> Result<(Value, Option<&'a Override>), Mistake> {
        let (mut expanded, mut leading, mut rest) = (String::new(), None, text);
        while let Some((before, after)) = rest.split_once("${") {
            expanded.push_str(before);
            if before.ends_with('$') {
                expanded.push('{');
                rest = after;
                continue;
            }
            let literal = "write `$${` for a literal `${`";
            let (name, after) = after
                .split_once('}')
                .ok_or_else(|| place.mistake("`${` is never closed").hint(literal))?;
            let (value, set) = self.values.get(name.trim()).ok_or_else(|| {
                let hint = if self.values.is_empty() {
                    format!("declare it under `params`, or {literal}")
                } else {
                    suggest(name, self.names())
                };
                place.mistake(format!("there is no parameter `{name}`")).hint(hint)
            })?;
            let spelt = cell::display(value);
            self.added_bytes += spelt.len();
            if self.added_bytes > MOST_BYTES {
                return Err(place.mistake("the parameters expand to more than 64 MB"));
            }
            let is_first = rest.len() == text.len() && before.is_empty();
            if is_first && after.is_empty() {
                return Ok((value.clone(), *set));
            }
            if value.is_null() || value.is_array() || value.is_object() {
                let hint = "only text, numbers and booleans can be part of a longer text";
                return Err(place
                    .mistake(format!("`{name}` is {value}, which cannot be spliced in"))
                    .hint(hint));
            }
            leading = leading.or(set.filter(|_| is_first));
            expanded.push_str(&spelt);
            rest = after;
        }
        Ok(((expanded + rest).into(), leading))
    }
}
