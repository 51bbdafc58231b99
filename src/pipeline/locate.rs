//! From a place in the YAML to a position in the text. Parsed values carry no positions, but errors
//! do, so the text is walked again to the place and made to fail there.

use std::fmt;
use std::ops::Range;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::diagnostic::Span;
use super::yaml::MERGE;

const FOUND: &str = "the place that was looked for";

/// The bytes of `text` at `spot`, or at the nearest place above it that is written down.
pub fn span(text: &str, spot: &Span) -> Option<Range<usize>> {
    let (line, column) = match spot {
        Span::Position(line, column) => (*line, *column),
        Span::Key(place) => nearest(text, &place.0, true),
        Span::Value(place) => nearest(text, &place.0, false),
        Span::Argument(_) => return None,
    };
    let line_start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
    let rest = text[line_start..].lines().next().unwrap_or_default();
    let start = rest.char_indices().nth(column - 1).map_or(rest.len(), |(index, _)| index);
    Some(line_start + start..line_start + start + token_length(&rest[start..]))
}

fn nearest(text: &str, steps: &[String], on_key: bool) -> (usize, usize) {
    let attempts = (1..=steps.len()).rev().flat_map(|length| [(length, false), (length, true)]);
    let mut found = attempts.filter_map(|(length, through_merges)| {
        let walk = Walk {
            steps: &steps[..length],
            on_key: on_key || length < steps.len(),
            through_merges,
        };
        let error = walk.deserialize(serde_yaml::Deserializer::from_str(text)).err()?;
        error.location().filter(|_| error.to_string().contains(FOUND))
    });
    found.next().map_or((1, 1), |location| (location.line(), location.column()))
}

fn token_length(rest: &str) -> usize {
    let end = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => rest[1..].find(quote).map(|end| end + 2),
        Some('{' | '[' | '$') => None,
        _ => [",", "}", "]", ": ", " #"].iter().filter_map(|end| rest.find(end)).min(),
    };
    rest[..end.unwrap_or(rest.len())].trim_end().trim_end_matches(':').len()
}

#[derive(Clone, Copy)]
struct Walk<'a> {
    steps: &'a [String],
    on_key: bool,
    through_merges: bool,
}

impl Walk<'_> {
    fn deeper(self) -> Self {
        Self { steps: &self.steps[1..], ..self }
    }
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        if self.steps.is_empty() {
            yaml.deserialize_any(Arrived)
        } else {
            yaml.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for index in 0.. {
            let is_next = self.steps[0] == index.to_string();
            let item = if is_next {
                items.next_element_seed(self.deeper())?
            } else {
                items.next_element::<IgnoredAny>()?.map(drop)
            };
            if item.is_none() {
                break;
            }
        }
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        let wanted = Some(self.steps[0].as_str()).filter(|_| self.on_key && self.steps.len() == 1);
        while let Some(key) = entries.next_key_seed(Key { wanted })? {
            if key == self.steps[0] {
                entries.next_value_seed(self.deeper())?;
            } else if key == MERGE && self.through_merges {
                entries.next_value_seed(self)?;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

/// Accepts nothing.
struct Arrived;

impl Visitor<'_> for Arrived {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(FOUND)
    }
}

struct Key<'a> {
    wanted: Option<&'a str>,
}

impl<'de> DeserializeSeed<'de> for Key<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<String, D::Error> {
        yaml.deserialize_str(self)
    }
}

impl Visitor<'_> for Key<'_> {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        if self.wanted == Some(key) { Err(E::custom(FOUND)) } else { Ok(key.to_owned()) }
    }
}
