//! Parses YAML text into a JSON value, applying merge keys and refusing duplicate keys.
//!
//! It has its own visitor because serde_yaml's `apply_merge` misses a merge of a merge, and
//! serde_yaml's error for a duplicate key points at the map and not at the key.

use std::cell::Cell;
use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Number, Value};

use super::diagnostic::{Diagnostic, Span};

pub const MERGE_KEY: &str = "<<";
/// The limit on the values in a file once its aliases are expanded.
const MAX_VALUES: usize = 2_000_000;
/// A text counts as one more value towards `MAX_VALUES` for every so many bytes.
const BYTES_PER_VALUE: usize = 64;
/// The YAML scanner takes quadratic time in the depth of brackets, and runs before the limit of 128
/// levels is applied. This limit is higher, as brackets inside text count towards it.
const MAX_OPEN_BRACKETS: usize = 2000;

pub fn parse(text: &str) -> Result<Value, Diagnostic> {
    check_open_brackets(text)?;
    ValueVisitor { value_count: &Cell::new(0) }
        .deserialize(serde_yaml::Deserializer::from_str(text))
        .map_err(|error| to_diagnostic(&error, text))
}

fn check_open_brackets(text: &str) -> Result<(), Diagnostic> {
    let mut num_open: usize = 0;
    for (line, number) in text.lines().zip(1..) {
        for (character, column) in line.chars().zip(1..) {
            match character {
                '[' | '{' => num_open += 1,
                ']' | '}' => num_open = num_open.saturating_sub(1),
                _ => {}
            }
            if num_open > MAX_OPEN_BRACKETS {
                return Err(Diagnostic {
                    span: Span::Position(number, column),
                    message: "values are nested more than 128 deep".to_owned(),
                    hint: Some("look for brackets left open".to_owned()),
                });
            }
        }
    }
    Ok(())
}

/// Rewords a serde_yaml error for users, and adds a hint.
fn to_diagnostic(error: &serde_yaml::Error, text: &str) -> Diagnostic {
    let line = error.location().map_or(1, |location| location.line());
    let column = error.location().map_or(1, |location| location.column());
    let diagnostic = |message: &str, hint: &str| Diagnostic {
        span: Span::Position(line, column),
        message: message.to_owned(),
        hint: Some(hint.to_owned()),
    };
    let message = error.to_string().replacen(&format!(" at line {line} column {column}"), "", 1);
    if let Some(start) = message.find("the key `") {
        diagnostic(&message[start..], "remove one, or rename it")
    } else if message.contains("repetition limit") || message.contains("aliases expand") {
        diagnostic(
            "the aliases expand to too much",
            "an alias inside an anchor multiplies each time that anchor is used; nest fewer",
        )
    } else if message.contains("recursion limit") {
        diagnostic(
            "values are nested more than 128 deep",
            "look for an alias inside its own anchor, or brackets left open",
        )
    } else {
        diagnostic(&message, syntax_hint(text.lines().nth(line - 1).unwrap_or_default()))
    }
}

/// Guesses the cause of a syntax error from the line that has it.
fn syntax_hint(line: &str) -> &'static str {
    let is_indented_with_tab = line.chars().take_while(|c| c.is_whitespace()).any(|c| c == '\t');
    let has_placeholder_in_brackets =
        line.split_once("${").is_some_and(|(before, _)| before.contains(['{', '[']));
    if is_indented_with_tab {
        "YAML is indented with spaces, not tabs"
    } else if has_placeholder_in_brackets {
        "inside { } or [ ], put a parameter in quotes: \"${name}\""
    } else if line.contains("{{") {
        "put a template in quotes: \"{{ column }}\""
    } else {
        "check the indentation and brackets here, \
         and put text that holds `: ` or starts with a symbol in quotes"
    }
}

/// A serde visitor that builds a JSON value. It counts the values that it builds, so that nested
/// aliases cannot exhaust memory.
#[derive(Clone, Copy)]
struct ValueVisitor<'a> {
    value_count: &'a Cell<usize>,
}

impl ValueVisitor<'_> {
    /// Adds to the count, and fails if the total is over the limit.
    fn count_values<E: de::Error>(self, added: usize) -> Result<(), E> {
        self.value_count.set(self.value_count.get() + added);
        if self.value_count.get() > MAX_VALUES {
            return Err(E::custom("aliases expand too far"));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for ValueVisitor<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Value, D::Error> {
        self.count_values(1)?;
        yaml.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for ValueVisitor<'_> {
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
        // Adding zero turns -0 into 0, so that both give the same cache key.
        Number::from_f64(number + 0.0)
            .map(Value::Number)
            .ok_or_else(|| E::custom("a number must be finite"))
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.count_values(text.len() / BYTES_PER_VALUE)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| items.next_element_seed(self).transpose()).collect()
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Value, A::Error> {
        let mut map = Map::new();
        while let Some(key) = entries.next_key_seed(UniqueKeyVisitor(&map))? {
            self.count_values(key.len() / BYTES_PER_VALUE)?;
            map.insert(key, entries.next_value_seed(self)?);
        }
        // The map's own keys win over merged ones, and an earlier merged map over a later one.
        let merged = match map.shift_remove(MERGE_KEY) {
            Some(Value::Array(maps)) => maps,
            single => single.into_iter().collect(),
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

/// A serde visitor that reads the next key of a map, and fails if the map already has that key.
struct UniqueKeyVisitor<'a>(&'a Map<String, Value>);

impl<'de> DeserializeSeed<'de> for UniqueKeyVisitor<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<String, D::Error> {
        yaml.deserialize_str(self)
    }
}

impl Visitor<'_> for UniqueKeyVisitor<'_> {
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
