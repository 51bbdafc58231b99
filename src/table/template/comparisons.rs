//! Makes comparisons with a number numeric, and refuses to order a text and a number.
//!
//! minijinja orders all text above all numbers, so `score >= 0.7` would hold for `n/a` and for `"0.1"`.

use std::cell::Cell;

use minijinja::value::ValueKind;
use minijinja::{Environment, Error, Value};

use super::jinja_error;
use super::tokens::{AddedFilters, Token, operand_end, template_tokens};

const TO_NUMBER_FILTER: &str = "_number";
// Where neither operand is a literal, these two filters see both and compare their kinds.
const LEFT_FILTER: &str = "_left";
const RIGHT_FILTER: &str = "_right";

thread_local! {
    static LEFT_KIND: Cell<ValueKind> = const { Cell::new(ValueKind::Undefined) };
}

pub fn add_comparison_filters(environment: &mut Environment) {
    environment.add_filter(TO_NUMBER_FILTER, to_number);
    environment.add_filter(LEFT_FILTER, |left: Value| {
        LEFT_KIND.set(left.kind());
        left
    });
    environment.add_filter(RIGHT_FILTER, |right: Value| {
        let kinds = [LEFT_KIND.replace(ValueKind::Undefined), right.kind()];
        let other = kinds.iter().find(|kind| matches!(kind, ValueKind::String | ValueKind::None));
        match other.filter(|_| kinds.contains(&ValueKind::Number)) {
            Some(ValueKind::String) => {
                Err(jinja_error("a text is compared with a number; add `| float` after it".into()))
            }
            Some(_) => Err(jinja_error(
                "a null is compared with a number; add `| default(0, true)` after it".into(),
            )),
            None => Ok(right),
        }
    });
}

/// Returns the filters that turn `0.7 <= score` into `0.7 <= score|_number`, and likewise for `<`,
/// `>` and `>=`, on whichever side the number is.
pub fn guard_comparisons(tokens: &[Token]) -> AddedFilters {
    let is_digits = |token: &Token| token.text.starts_with(|c: char| c.is_ascii_digit());
    let mut filters = AddedFilters::new();
    for index in (1..tokens.len()).filter(|&index| is_ordering(&tokens[index])) {
        let (left, right) = (&tokens[..index], &tokens[index + 1..]);
        let right = &right[usize::from(right.first().is_some_and(|token| token.text == "="))..];
        let left_end = tokens[index - 1].end;
        // The digits in `pair.0` are an index, and not a number.
        let left_is_number = match left {
            [.., whole, dot, _] if dot.text == "." => is_digits(whole),
            _ => is_digits(&left[index - 1]),
        };
        if right.iter().find(|token| token.text != "-").is_some_and(is_digits) {
            filters.push((left_end, TO_NUMBER_FILTER));
        } else if let Some(right_end) = operand_end(right) {
            if left_is_number {
                filters.push((right_end, TO_NUMBER_FILTER));
            } else if tokens.iter().all(|token| !["~", "*"].contains(&token.text)) {
                // Without those operators, an operand has the kind of its nearest term.
                filters.extend([(left_end, LEFT_FILTER), (right_end, RIGHT_FILTER)]);
            }
        }
    }
    filters
}

fn is_ordering(token: &Token) -> bool {
    token.text == "<" || token.text == ">"
}

/// Returns whether some template within `parameters` orders two values. Earlier versions of the
/// operators guard fewer comparisons, so their results are kept only if none does.
pub fn has_comparison(parameters: &serde_json::Value) -> bool {
    match parameters {
        serde_json::Value::String(source) => template_tokens(source).iter().any(is_ordering),
        serde_json::Value::Array(items) => items.iter().any(has_comparison),
        serde_json::Value::Object(map) => map.values().any(has_comparison),
        _ => false,
    }
}

/// Converts text to the number that it spells. Other text and null are errors, and any other value
/// passes through.
fn to_number(value: Value) -> Result<Value, Error> {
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
