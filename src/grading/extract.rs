//! Extracts the part of a completion that is graded.

use anyhow::{Context, Result, bail};
use fancy_regex::Regex;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::numbers::last_number;
use crate::table::cell;

/// How many opening brackets are tried as the start of a JSON value. Each try may read the whole text.
const MAX_JSON_STARTS: usize = 1000;

// The parameter `extract`.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum ExtractConfig {
    Named(NamedExtraction),
    WithArgument(ExtractArguments),
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum NamedExtraction {
    LastNumber,
    Boxed,
    FirstLine,
    LastLine,
}

// Exactly one of these is set.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ExtractArguments {
    /// The rest of the line after the last occurrence of this text.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    after: Option<String>,
    /// The contents of the last block with this tag: `answer` reads `<answer>…</answer>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1))]
    tag: Option<String>,
    /// The last match of this pattern, or its first group.
    #[serde(skip_serializing_if = "Option::is_none")]
    regex: Option<String>,
    /// The value at this JSON pointer, such as `/name`, in the text's last JSON value. `""` is the whole value.
    #[serde(skip_serializing_if = "Option::is_none")]
    json: Option<String>,
}

/// A checked `ExtractConfig`, ready to apply.
pub enum Extractor {
    Named(NamedExtraction),
    After(String),
    Tag {
        open: String,
        close: String,
    },
    Regex(Regex),
    /// A string is extracted without its quotes, unless `keeps_quotes`.
    Json {
        pointer: String,
        keeps_quotes: bool,
    },
}

impl Extractor {
    pub fn new(config: &ExtractConfig) -> Result<Self> {
        let ExtractArguments { after, tag, regex, json } = match config {
            ExtractConfig::Named(name) => return Ok(Self::Named(*name)),
            ExtractConfig::WithArgument(arguments) => arguments.clone(),
        };
        Ok(match (after, tag, regex, json) {
            (Some(marker), None, None, None) => Self::After(marker),
            (None, Some(tag), None, None) => {
                let tag = tag.trim_matches(['<', '>']);
                Self::Tag { open: format!("<{tag}>"), close: format!("</{tag}>") }
            }
            (None, None, Some(pattern), None) => Self::Regex(compile_pattern(&pattern)?),
            (None, None, None, Some(pointer)) if pointer.is_empty() || pointer.starts_with('/') => {
                Self::Json { pointer, keeps_quotes: false }
            }
            (None, None, None, Some(pointer)) => {
                bail!("a JSON pointer starts with a slash, as in `/{pointer}`")
            }
            _ => bail!("`extract` takes exactly one of `after`, `tag`, `regex` and `json`"),
        })
    }

    /// Makes a value that is extracted from JSON stay valid JSON, for a grader that parses it again.
    pub fn keep_json_quotes(&mut self) {
        if let Self::Json { keeps_quotes, .. } = self {
            *keeps_quotes = true;
        }
    }

    /// Returns the extracted text, trimmed, or `None` if there is nothing to extract.
    pub fn extract(&self, text: &str) -> Result<Option<String>> {
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        let found = match self {
            Self::Named(NamedExtraction::LastNumber) => last_number(text).map(|n| &text[n.range]),
            Self::Named(NamedExtraction::Boxed) => last_boxed(text),
            Self::Named(NamedExtraction::FirstLine) => lines.next(),
            Self::Named(NamedExtraction::LastLine) => lines.next_back(),
            Self::After(marker) => {
                text.rsplit_once(marker).and_then(|(_, rest)| rest.lines().next())
            }
            Self::Tag { open, close } => {
                let blocks = text.split(open).skip(1).filter_map(|rest| rest.split_once(close));
                blocks.last().map(|(contents, _)| contents)
            }
            Self::Regex(regex) => last_match(regex, text)?,
            Self::Json { pointer, keeps_quotes } => {
                let value = last_json(text);
                let found = value.as_ref().and_then(|value| value.pointer(pointer));
                let found = found.filter(|found| !found.is_null());
                return Ok(found.map(|found| match keeps_quotes {
                    true => found.to_string(),
                    false => cell::display(found).into_owned(),
                }));
            }
        };
        Ok(found.map(str::trim).filter(|found| !found.is_empty()).map(str::to_owned))
    }
}

/// Compiles a user's regular expression. Look-around and back-references work, as in Python.
pub fn compile_pattern(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).context("this is not a valid regular expression")
}

fn last_match<'t>(regex: &Regex, text: &'t str) -> Result<Option<&'t str>> {
    let group = usize::from(regex.captures_len() > 1);
    let mut last = None;
    for captures in regex.captures_iter(text) {
        let captures =
            captures.context("the pattern of `extract` backtracks too much; simplify it")?;
        last = captures.get(group).map(|found| found.as_str());
    }
    Ok(last)
}

/// Returns the contents of the last `\boxed{…}`, which may hold braces of its own.
fn last_boxed(text: &str) -> Option<&str> {
    let (_, rest) = text.rsplit_once(r"\boxed")?;
    let rest = rest.trim_start().strip_prefix('{')?;
    let mut depth = 1;
    for (end, character) in rest.char_indices() {
        depth += i32::from(character == '{') - i32::from(character == '}');
        if depth == 0 {
            return Some(&rest[..end]);
        }
    }
    None
}

/// Returns the last JSON map or list in `text`, which may have prose or a code fence around it.
fn last_json(mut text: &str) -> Option<Value> {
    let mut last = None;
    for _ in 0..MAX_JSON_STARTS {
        let Some(start) = text.find(['{', '[']) else { break };
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter();
        let length = match values.next() {
            Some(Ok(value)) => {
                last = Some(value);
                values.byte_offset()
            }
            // A value that is cut off or malformed is not replaced by one of the values inside it.
            Some(Err(error)) if error.is_eof() => break,
            _ => match bracketed_length(&text[start..]) {
                Some(length) => length,
                // Prose may leave a square bracket open, as in the interval `[0, 1)`.
                None if text[start..].starts_with('[') => 1,
                None => break,
            },
        };
        text = &text[start + length..];
    }
    last
}

/// Returns the length of `text` up to the bracket that closes its first, if one does.
fn bracketed_length(text: &str) -> Option<usize> {
    let mut depth = 0;
    for (index, bracket) in text.match_indices(['{', '[', '}', ']']) {
        depth += if ["{", "["].contains(&bracket) { 1 } else { -1 };
        if depth == 0 {
            return Some(index + 1);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn extract(config: Value, text: &str) -> Option<String> {
        Extractor::new(&serde_json::from_value(config).unwrap()).unwrap().extract(text).unwrap()
    }

    #[test]
    fn each_extraction_takes_the_last_of_its_kind() {
        for (config, text, expected) in [
            (json!("last_number"), "3 apples cost $1,200.", "$1,200"),
            (json!("boxed"), r"\boxed{1} or \boxed{\frac{1}{2}}.", r"\frac{1}{2}"),
            (json!("first_line"), "\n a \r\nb", "a"),
            (json!("last_line"), "a\r\n b \n\n", "b"),
            (json!({"after": "####"}), "#### 1\n#### 2 \nbye", "2"),
            (json!({"tag": "answer"}), "<answer>1</answer><answer>\n2\n</answer><answer>3", "2"),
            (json!({"regex": r"\(([A-D])\)"}), "(A) no, (C) yes", "C"),
            (json!({"regex": r"(?<=is )\w+"}), "it is red", "red"),
            (json!({"json": "/a/0"}), "See [1]:\n```json\n{\"a\": [\"x\"]}\n```", "x"),
            (json!({"json": ""}), "{oops} {\"a\": {\"b\": 1}}", r#"{"a":{"b":1}}"#),
        ] {
            assert_eq!(extract(config, text).as_deref(), Some(expected), "{text}");
        }
    }

    #[test]
    fn an_unfinished_or_empty_answer_is_nothing() {
        for (config, text) in [
            (json!("last_number"), "none"),
            (json!("boxed"), r"\boxed{1"),
            (json!("first_line"), " \n"),
            (json!({"after": "####"}), "####\n5"),
            (json!({"tag": "answer"}), "<answer>5"),
            (json!({"json": ""}), r#"{"a": {"b": 1}, "c"#),
            (json!({"json": ""}), "{'name': 'Ada', 'tags': []}"),
            (json!({"json": ""}), r#"{"a": [1],}"#),
            (json!({"json": "/b"}), r#"{"a": 1}"#),
        ] {
            assert_eq!(extract(config, text), None, "{text}");
        }
    }
}
