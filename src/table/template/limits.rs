//! Limits the work that a template may do for one row, and the size of what it gives.

use std::io::Write;

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, State, Template, Value};

use super::context::context_of;
use super::jinja_error;
use crate::table::{MAX_ROW_BYTES, Row};

/// The number of minijinja's instructions that one row may cost.
pub const MAX_INSTRUCTIONS: u64 = 1_000_000;
/// serde_json reads at most 128 levels, and a stored value must stay within them with its row around it.
const MAX_DEPTH: usize = 120;
const MAX_INDENT: usize = 64;
const JSON_BYTES_PER_INSTRUCTION: u64 = 64;

/// A buffer that accepts no more than `MAX_ROW_BYTES`.
struct BoundedBuffer(Vec<u8>);

impl Write for BoundedBuffer {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        let bytes_left = MAX_ROW_BYTES - self.0.len();
        self.0.write(&bytes[..bytes.len().min(bytes_left)])
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

/// Renders `template`, and stops with an error as soon as the text is too long for a row.
pub fn render_within_limit(template: &Template, row: &Row) -> Result<String, Error> {
    let mut buffer = BoundedBuffer(vec![]);
    match template.render_captured_to(context_of(row), &mut buffer) {
        Err(error) if error.kind() == ErrorKind::WriteFailure => Err(too_large_error()),
        result => result.map(|_| String::from_utf8_lossy(&buffer.0).into_owned()),
    }
}

/// minijinja's filter `tojson`, which on its own would build a text of any size before it is charged.
pub fn tojson(
    state: &State,
    value: &Value,
    indent: Option<Value>,
    options: Kwargs,
) -> Result<Value, Error> {
    check_storable(value)?;
    let spaces = indent.clone().or(options.peek("indent")?).and_then(|indent| indent.as_usize());
    if spaces.is_some_and(|spaces| spaces > MAX_INDENT) {
        return Err(jinja_error(format!("`tojson` indents by at most {MAX_INDENT} spaces")));
    }
    let json = minijinja::filters::tojson(value, indent, options)?;
    state.consume_fuel(json.as_str().map_or(0, str::len) as u64 / JSON_BYTES_PER_INSTRUCTION)?;
    Ok(json)
}

/// Fails if part of `value` is undefined, or if it is too large or too deep to store.
///
/// This must come before serialising, because a list may be lazy and far larger than memory.
pub fn check_storable(value: &Value) -> Result<(), Error> {
    let mut bytes_left = MAX_ROW_BYTES;
    check_part(value, &mut bytes_left, 0)
}

fn check_part(value: &Value, bytes_left: &mut usize, depth: usize) -> Result<(), Error> {
    // Any value takes about two bytes or more as JSON.
    let size = value.as_str().map_or(2, str::len).max(2);
    *bytes_left = bytes_left.checked_sub(size).ok_or_else(too_large_error)?;
    if depth > MAX_DEPTH {
        return Err(jinja_error(format!(
            "the template gives values that are nested more than {MAX_DEPTH} deep"
        )));
    }
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => {
            for item in value.try_iter()? {
                check_part(&item, bytes_left, depth + 1)?;
            }
        }
        ValueKind::Map => {
            for key in value.try_iter()? {
                check_part(&value.get_item(&key)?, bytes_left, depth + 1)?;
            }
        }
        ValueKind::Undefined => return Err(ErrorKind::UndefinedError.into()),
        _ => {}
    }
    Ok(())
}

/// Returns whether `predicate` holds for some value at any depth that is not itself a list or a map.
/// `value` must have passed `check_storable`.
pub fn any_part(value: &Value, predicate: &impl Fn(&Value) -> bool) -> bool {
    let items = || value.try_iter().into_iter().flatten();
    match value.kind() {
        ValueKind::Seq | ValueKind::Iterable => items().any(|item| any_part(&item, predicate)),
        ValueKind::Map => {
            items().flat_map(|key| value.get_item(&key)).any(|item| any_part(&item, predicate))
        }
        _ => predicate(value),
    }
}

pub fn too_large_error() -> Error {
    jinja_error(format!("the template gives more than {} MB for one row", MAX_ROW_BYTES >> 20))
}
