//! The filters `regex_search`, `regex_findall` and `regex_replace`, with Ansible's arguments and results.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use fancy_regex::{Captures, Regex};
use minijinja::value::{Kwargs, Rest};
use minijinja::{Error, ErrorKind, Value};

use super::jinja_error;
use super::limits::too_large_error;
use super::nulls::refuse_nulls;
use crate::table::MAX_ROW_BYTES;
use crate::text::shorten;

/// A pattern may come from a row, so the cache is emptied when it holds this many.
const MAX_CACHED_PATTERNS: usize = 64;

thread_local! {
    static COMPILED: RefCell<HashMap<String, Rc<Regex>>> = RefCell::default();
}

/// Returns the first match, or a null. With `groups` such as `\1` or `\g<name>`, it returns a list of those.
pub fn regex_search(
    value: &Value,
    pattern: &str,
    groups: Rest<String>,
    options: Kwargs,
) -> Result<Value, Error> {
    let regex = compile_with_flags(pattern, &options)?;
    let group_index = |argument: &String| match parse_replacement(argument, &regex)?[..] {
        [Piece::Group(index)] => Ok(index),
        _ => Err(jinja_error(format!(r"`{argument}` is not a group, such as '\1' or '\g<name>'"))),
    };
    let groups = groups.iter().map(group_index).collect::<Result<Vec<_>, Error>>()?;
    let Some(text) = input_text(value)? else { return Ok(Value::from(())) };
    let Some(found) = regex.captures(text.as_str()).map_err(match_error)? else {
        return Ok(Value::from(()));
    };
    let group = |index: usize| Value::from(found.get(index).map(|group| group.as_str()));
    Ok(if groups.is_empty() { group(0) } else { groups.into_iter().map(group).collect() })
}

/// Returns every match. As in Python, a pattern with one group gives that group, and one with
/// several gives a list of them for each match.
pub fn regex_findall(value: &Value, pattern: &str, options: Kwargs) -> Result<Value, Error> {
    let regex = compile_with_flags(pattern, &options)?;
    let Some(text) = input_text(value)? else { return Ok(Value::from(())) };
    let first_group = usize::from(regex.captures_len() > 1);
    let mut matches = vec![];
    let mut bytes = 0;
    for found in regex.captures_iter(text.as_str()) {
        let found = found.map_err(match_error)?;
        let groups: Vec<&str> =
            (first_group..regex.captures_len()).map(|index| group_text(&found, index)).collect();
        bytes += groups.iter().map(|group| group.len() + 2).sum::<usize>();
        if bytes > MAX_ROW_BYTES {
            return Err(too_large_error());
        }
        matches.push(match groups[..] {
            [only] => Value::from(only),
            _ => groups.into_iter().collect(),
        });
    }
    Ok(matches.into())
}

/// Replaces every match, or the first `count` of them.
pub fn regex_replace(
    value: &Value,
    pattern: &str,
    replacement: Rest<Value>,
    options: Kwargs,
) -> Result<Value, Error> {
    let count = options.get::<Option<usize>>("count")?.filter(|&count| count > 0);
    let regex = compile_with_flags(pattern, &options)?;
    let pieces = match &replacement[..] {
        [] => vec![],
        [replacement] => parse_replacement(&to_text(replacement)?, &regex)?,
        _ => return Err(ErrorKind::TooManyArguments.into()),
    };
    let Some(text) = input_text(value)? else { return Ok(Value::from(())) };
    let mut replaced = String::new();
    let mut copied = 0;
    for found in regex.captures_iter(text.as_str()).take(count.unwrap_or(usize::MAX)) {
        let found = found.map_err(match_error)?;
        let Some(whole) = found.get(0) else { continue };
        replaced += text.get(copied..whole.start()).unwrap_or_default();
        copied = whole.end();
        for piece in &pieces {
            match *piece {
                Piece::Char(c) => replaced.push(c),
                Piece::Group(index) => replaced += group_text(&found, index),
            }
            if replaced.len() > MAX_ROW_BYTES {
                return Err(too_large_error());
            }
        }
    }
    Ok(Value::from(replaced + &text[copied..]))
}

pub fn check_pattern(pattern: &str) -> Result<(), Error> {
    compile("", pattern).map(drop)
}

/// Returns a filter's input as text, or `None` for a null.
fn input_text(value: &Value) -> Result<Option<String>, Error> {
    (!value.is_none()).then(|| to_text(value)).transpose()
}

fn to_text(value: &Value) -> Result<String, Error> {
    if value.is_undefined() {
        return Err(ErrorKind::UndefinedError.into());
    }
    refuse_nulls(value).map(|()| value.to_string())
}

/// A group that took no part in the match is empty.
fn group_text<'t>(found: &Captures<'t, str>, index: usize) -> &'t str {
    found.get(index).map_or("", |group| group.as_str())
}

/// Reads the options `ignorecase` and `multiline`, and fails if any other is still unread.
fn compile_with_flags(pattern: &str, options: &Kwargs) -> Result<Rc<Regex>, Error> {
    let mut flags = String::new();
    for (option, flag) in [("ignorecase", "(?i)"), ("multiline", "(?m)")] {
        if options.get::<Option<Value>>(option)?.is_some_and(|value| value.is_true()) {
            flags += flag;
        }
    }
    options.assert_all_used()?;
    compile(&flags, pattern)
}

fn compile(flags: &str, pattern: &str) -> Result<Rc<Regex>, Error> {
    let pattern = restore_escapes(pattern);
    let source = format!("{flags}{pattern}");
    COMPILED.with_borrow_mut(|compiled| {
        if let Some(regex) = compiled.get(&source) {
            return Ok(regex.clone());
        }
        let regex = Rc::new(Regex::new(&source).map_err(|error| {
            let pattern = shorten(&pattern, 60);
            jinja_error(format!("`{pattern}` is not a valid regular expression: {error}"))
        })?);
        if compiled.len() == MAX_CACHED_PATTERNS {
            compiled.clear();
        }
        compiled.insert(source, regex.clone());
        Ok(regex)
    })
}

/// Jinja reads `'\1'` and `'\b'` as control characters. This turns them back into what was typed.
fn restore_escapes(text: &str) -> String {
    let mut restored = String::new();
    for c in text.chars() {
        match c {
            '\x01'..='\x07' => restored += &format!(r"\{}", u32::from(c)),
            '\x08' => restored += r"\b",
            _ => restored.push(c),
        }
    }
    restored
}

/// One piece of a replacement.
enum Piece {
    Char(char),
    Group(usize),
}

/// Reads `\1`, `\g<1>`, `\g<name>`, `\n`, `\t` and `\\`. Any other backslash stands for itself.
fn parse_replacement(replacement: &str, regex: &Regex) -> Result<Vec<Piece>, Error> {
    let replacement = restore_escapes(replacement);
    let mut pieces = vec![];
    let mut rest = replacement.as_str();
    while let Some(c) = rest.chars().next() {
        rest = &rest[c.len_utf8()..];
        let digits = rest.bytes().take(2).take_while(u8::is_ascii_digit).count();
        let (piece, after) = if c != '\\' {
            (Piece::Char(c), rest)
        } else if digits > 0 {
            (find_group(&rest[..digits], regex)?, &rest[digits..])
        } else if let Some((name, after)) = rest.strip_prefix("g<").and_then(|r| r.split_once('>'))
        {
            (find_group(name, regex)?, after)
        } else {
            match rest.split_at_checked(1) {
                Some(("n", after)) => (Piece::Char('\n'), after),
                Some(("t", after)) => (Piece::Char('\t'), after),
                Some(("\\", after)) => (Piece::Char(c), after),
                _ => (Piece::Char(c), rest),
            }
        };
        pieces.push(piece);
        rest = after;
    }
    Ok(pieces)
}

fn find_group(name: &str, regex: &Regex) -> Result<Piece, Error> {
    let numbered = name.parse::<usize>().ok().filter(|&index| index < regex.captures_len());
    let index = numbered.or_else(|| regex.capture_names().position(|group| group == Some(name)));
    index.map(Piece::Group).ok_or_else(|| jinja_error(format!("the pattern has no group `{name}`")))
}

fn match_error(_: fancy_regex::Error) -> Error {
    jinja_error("the regular expression backtracks too much; simplify it".into())
}
