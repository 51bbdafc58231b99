//! Makes an expression's comparisons with a number numeric.
//!
//! minijinja orders all text above all numbers, so `score >= 0.7` would hold for `n/a` and for `"0.1"`.

use minijinja::value::ValueKind;
use minijinja::{Error, Value};

use super::jinja_error;

/// The name under which `to_number` is registered as a filter.
pub const TO_NUMBER_FILTER: &str = "_number";

/// Rewrites `score >= 0.7` as `score |_number >= 0.7`, and likewise for `<`, `<=` and `>`.
/// String literals are left alone.
pub fn coerce_numeric_comparisons(expression: &str) -> String {
    let mut rewritten = String::new();
    let mut open_quote = None;
    let mut previous = ' ';
    for (offset, c) in expression.char_indices() {
        let is_quote = "'\"".contains(c) && previous != '\\';
        match open_quote {
            None if "<>".contains(c) => {
                let right_side = expression[offset + 1..].trim_start_matches(['=', ' ', '-']);
                if right_side.starts_with(|c: char| c.is_ascii_digit()) {
                    rewritten += &format!("|{TO_NUMBER_FILTER} ");
                }
            }
            None if is_quote => open_quote = Some(c),
            Some(quote) if is_quote && quote == c => open_quote = None,
            _ => {}
        }
        rewritten.push(c);
        previous = c;
    }
    rewritten
}

/// Converts text to the number that it spells. Other text and null are errors, and any other value
/// passes through.
pub fn to_number(value: Value) -> Result<Value, Error> {
    if !matches!(value.kind(), ValueKind::String | ValueKind::None) {
        return Ok(value);
    }
    match value.as_str().and_then(|text| text.trim().parse::<f64>().ok()) {
        Some(number) if number.is_finite() => Ok(number.into()),
        _ => Err(jinja_error(format!(
            "{value:?} is compared with a number; correct it, or give it a value with \
             `| default(0, true)` if it is empty"
        ))),
    }
}
