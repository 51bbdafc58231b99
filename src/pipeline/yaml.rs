//! YAML text to a JSON value, with merge keys applied and duplicate keys refused.
//!
//! serde_yaml's own `apply_merge` misses a merge of a merge, and its errors for duplicates point at
//! the map, not at the key.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

use super::diagnostic::{Diagnostic, Span};

pub const MERGE: &str = "<<";
/// Values in a file once its aliases are expanded. Long texts count as several.
const MOST_VALUES: usize = 2_000_000;

pub fn parse(text: &str) -> Result<Value, Diagnostic> {
    Node { values: &Cell::new(0) }
        .deserialize(serde_yaml::Deserializer::from_str(text))
        .map_err(|error| explain(&error, text))
}

fn explain(error: &serde_yaml::Error, text: &str) -> Diagnostic {
    let (line, column) =
        error.location().map_or((1, 1), |location| (location.line(), location.column()));
    let written = text.lines().nth(line - 1).unwrap_or_default();
    let full = error.to_string();
    let message = full.replacen(&format!(" at line {line} column {column}"), "", 1);
    let (message, hint) = if let Some(start) = message.find("the key `") {
        (&message[start..], "remove one, or rename it")
    } else if message.contains("repetition limit") || message.contains("aliases expand") {
        (
            "the aliases expand to too much",
            "an alias inside an anchor multiplies each time that anchor is used; nest fewer",
        )
    } else if message.contains("recursion limit") {
        (
            "values are nested more than 128 deep",
            "look for an alias inside its own anchor, or brackets left open",
        )
    } else if written.chars().take_while(|c| c.is_whitespace()).any(|c| c == '\t') {
        (message.as_str(), "YAML is indented with spaces, not tabs")
    } else if written.contains("${")
        && written.split("${").next().is_some_and(|before| before.contains(['{', '[']))
    {
        (message.as_str(), "inside { } or [ ], put a parameter in quotes: \"${name}\"")
    } else if written.contains("{{") {
        (message.as_str(), "put a template in quotes: \"{{ column }}\"")
    } else {
        (
            message.as_str(),
            "check the indentation and brackets here, and put text that holds `: \
                 ` or starts with a symbol in quotes",
        )
    };
    Diagnostic {
        span: Span::Position(line, column),
        message: message.to_owned(),
        hint: Some(hint.to_owned()),
    }
}

#[derive(Clone, Copy)]
struct Node<'a> {
    values: &'a Cell<usize>,
}

impl Node<'_> {
    fn count<E: de::Error>(self, values: usize) -> Result<(), E> {
        self.values.set(self.values.get() + values);
        if self.values.get() > MOST_VALUES {
            Err(E::custom("aliases expand too far"))
        } else {
            Ok(())
        }
    }
}

impl<'de> DeserializeSeed<'de> for Node<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Value, D::Error> {
        self.count(1)?;
        yaml.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Node<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("text, a number of up to 64 bits, a list or a map, with no `!tag`")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    fn visit_bool<E>(self, flag: bool) -> Result<Value, E> {
        Ok(flag.into())
    }

    fn visit_i64<E>(self, number: i64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_u64<E>(self, number: u64) -> Result<Value, E> {
        Ok(number.into())
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Value, E> {
        // Adding zero turns -0 into 0, which would otherwise be another key.
        Number::from_f64(number + 0.0)
            .map(Value::Number)
            .ok_or_else(|| E::custom("a number must be finite"))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.count(text.len() / 64)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key_seed(NewKey(&map))? {
            self.count(key.len() / 64)?;
            map.insert(key, entries.next_value_seed(self)?);
        }
        let merged = match map.shift_remove(MERGE) {
            Some(Value::Array(maps)) => maps,
            one => one.into_iter().collect(),
        };
        for other in merged {
            let Value::Object(other) = other else {
                return Err(de::Error::custom(
                    "`<<` merges a map or a list of maps, as in `<<: *defaults`",
                ));
            };
            for (key, value) in other {
                map.entry(key).or_insert(value);
            }
        }
        Ok(map.into())
    }
}

/// A key that the map does not have yet.
struct NewKey<'a>(&'a Map<String, Value>);

impl<'de> DeserializeSeed<'de> for NewKey<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<String, D::Error> {
        yaml.deserialize_str(self)
    }
}

impl Visitor<'_> for NewKey<'_> {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a name as the key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        if self.0.contains_key(key) {
            Err(E::custom(format!("the key `{key}` is given twice")))
        } else {
            Ok(key.to_owned())
        }
    }
}
