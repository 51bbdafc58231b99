//! Finds the bytes of a file that a diagnostic's span points at.
//!
//! serde_yaml gives positions only to errors, and not to values. So the text is deserialised again
//! by a visitor that walks down the span's path and fails on purpose when it arrives.
//!
//! A second parser with spans would be shorter, but it must accept all that serde_yaml accepts.
//! `saphyr-parser` does not: it refuses a quoted text or a `{…}` whose next line is not indented
//! further, and every position after that line would be lost.

use std::fmt;
use std::ops::Range;

use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::diagnostic::Span;
use super::yaml::MERGE_KEY;

/// The text that tells the deliberate error from a real one.
const FOUND_MARKER: &str = "the place that was looked for";

/// A position in a text. Both numbers start at 1, and the column counts characters.
struct LineColumn {
    line: usize,
    column: usize,
}

/// Returns the byte range of the token that `span` points at. A path that `text` does not have
/// falls back to the nearest key above it. A `--set` is not in the text, and gives `None`.
pub fn byte_range(text: &str, span: &Span) -> Option<Range<usize>> {
    let LineColumn { line, column } = match *span {
        Span::Position(line, column) => LineColumn { line, column },
        Span::Key(ref path) => find_nearest(text, &path.0, true),
        Span::Value(ref path) => find_nearest(text, &path.0, false),
        Span::Argument(_) => return None,
    };
    let line_start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
    let line_text = text[line_start..].lines().next().unwrap_or_default();
    let offset = line_text.char_indices().nth(column - 1).map_or(line_text.len(), |(byte, _)| byte);
    let start = line_start + offset;
    Some(start..start + token_length(&line_text[offset..]))
}

/// Returns the position of the longest prefix of `segments` that `text` has.
fn find_nearest(text: &str, segments: &[String], stop_at_key: bool) -> LineColumn {
    for length in (1..=segments.len()).rev() {
        // A key that a map has itself wins over one that it merges in with `<<`.
        for follow_merges in [false, true] {
            let walker = PathWalker {
                segments: &segments[..length],
                stop_at_key: stop_at_key || length < segments.len(),
                follow_merges,
            };
            if let Err(error) = walker.deserialize(serde_yaml::Deserializer::from_str(text))
                && error.to_string().contains(FOUND_MARKER)
                && let Some(location) = error.location()
            {
                return LineColumn { line: location.line(), column: location.column() };
            }
        }
    }
    LineColumn { line: 1, column: 1 }
}

/// Estimates the length in bytes of the token at the start of `rest`, which is part of one line.
fn token_length(rest: &str) -> usize {
    let end = match rest.chars().next() {
        Some(quote @ ('"' | '\'')) => rest[1..].find(quote).map(|end| end + 2),
        Some('{' | '[' | '$') => None,
        _ => [",", "}", "]", ": ", " #"].iter().filter_map(|end| rest.find(end)).min(),
    };
    rest[..end.unwrap_or(rest.len())].trim_end().trim_end_matches(':').len()
}

/// A serde visitor that follows a path, and fails with `FOUND_MARKER` at its end.
#[derive(Clone, Copy)]
struct PathWalker<'a> {
    /// The part of the path that is still to be followed.
    segments: &'a [String],
    /// Whether to fail at the last key, and not at its value.
    stop_at_key: bool,
    /// Whether to look inside the values of `<<` keys too.
    follow_merges: bool,
}

impl PathWalker<'_> {
    fn descend(self) -> Self {
        Self { segments: &self.segments[1..], ..self }
    }
}

impl<'de> DeserializeSeed<'de> for PathWalker<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<(), D::Error> {
        if self.segments.is_empty() {
            yaml.deserialize_any(FailAtValue)
        } else {
            yaml.deserialize_any(self)
        }
    }
}

impl<'de> Visitor<'de> for PathWalker<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a list or a map")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        for index in 0.. {
            let item = if self.segments[0] == index.to_string() {
                items.next_element_seed(self.descend())?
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
        let segment = self.segments[0].as_str();
        let target = (self.stop_at_key && self.segments.len() == 1).then_some(segment);
        while let Some(key) = entries.next_key_seed(FailAtKey { target })? {
            if key == segment {
                entries.next_value_seed(self.descend())?;
            } else if key == MERGE_KEY && self.follow_merges {
                entries.next_value_seed(self)?;
            } else {
                entries.next_value::<IgnoredAny>()?;
            }
        }
        Ok(())
    }
}

/// A serde visitor that accepts no value, so serde fails with "expected `FOUND_MARKER`".
struct FailAtValue;

impl Visitor<'_> for FailAtValue {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(FOUND_MARKER)
    }
}

/// A serde visitor that reads the key of a map, and fails with `FOUND_MARKER` if it is `target`.
struct FailAtKey<'a> {
    target: Option<&'a str>,
}

impl<'de> DeserializeSeed<'de> for FailAtKey<'_> {
    type Value = String;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<String, D::Error> {
        yaml.deserialize_str(self)
    }
}

impl Visitor<'_> for FailAtKey<'_> {
    type Value = String;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("a key")
    }

    fn visit_str<E: de::Error>(self, key: &str) -> Result<String, E> {
        if self.target == Some(key) { Err(E::custom(FOUND_MARKER)) } else { Ok(key.to_owned()) }
    }
}
