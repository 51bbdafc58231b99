//! Keeps a null from becoming the word `None`, which is how Jinja writes it.
//!
//! A text filter passes a null on. Wherever a null would become part of a text, it is an error.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs};
use minijinja::{Environment, Error, State, Value};
use minijinja_contrib::pycompat;
use regex::Regex;

use super::limits::{any_part, check_storable};
use super::tokens::{AddedFilters, Token, operand_end};
use super::{jinja_error, list_index, strict_environment};

/// The built-in filters that turn their input into text.
const TEXT_FILTERS: &str =
    "capitalize e escape format indent join lower pprint replace safe string title trim upper";
/// The name of the filter that guards each operand of `~`.
const NOT_NULL_FILTER: &str = "_not_null";

/// An environment in which the text filters are still minijinja's own.
static BUILT_IN: LazyLock<Environment<'static>> = LazyLock::new(strict_environment);

pub fn add_null_guards(environment: &mut Environment<'static>) {
    environment.set_formatter(|out, state, value| {
        if value.is_none() {
            return Err(null_error());
        }
        minijinja::escape_formatter(out, state, value)
    });
    environment.set_unknown_method_callback(|state, value, method, arguments| {
        if ["format", "join", "replace"].contains(&method) {
            arguments.iter().try_for_each(refuse_nulls)?;
        }
        if let ("index", ValueKind::Seq, [wanted]) = (method, value.kind(), arguments) {
            return list_index(value, wanted);
        }
        pycompat::unknown_method_callback(state, value, method, arguments)
    });
    environment.add_filter(NOT_NULL_FILTER, |value: Value| refuse_nulls(&value).map(|()| value));
    for name in TEXT_FILTERS.split_whitespace() {
        environment.add_filter(name, move |state: &State, arguments: Rest<ValueOrKwargs>| {
            apply_text_filter(state, name, &arguments.into_values())
        });
    }
}

/// Returns whether `source` may use an operator or a filter that these guards affect. If so, a result
/// that was stored without the guards may differ. In doubt, it returns true.
pub fn may_stringify_null(source: &str) -> bool {
    static USE: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(&format!(r"~|[|.]\s*({})\b", TEXT_FILTERS.replace(' ', "|"))).unwrap()
    });
    USE.is_match(source)
}

/// Fails if `value` is a null, or a list or map that holds one.
pub fn refuse_nulls(value: &Value) -> Result<(), Error> {
    if value.as_object().is_some() {
        check_storable(value)?;
    }
    if any_part(value, &Value::is_none) { Err(null_error()) } else { Ok(()) }
}

fn null_error() -> Error {
    jinja_error("a null would be written as `None`; add `| default('', true)`".into())
}

/// The first of `arguments` is the filter's input.
fn apply_text_filter(state: &State, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    let mut built_in = BUILT_IN.empty_state();
    if let [input, ..] = arguments
        && input.is_none()
    {
        return Ok(input.clone());
    }
    if let ("join", [items, rest @ ..]) = (name, arguments)
        && let Some(attribute) = joined_attribute(rest)
    {
        // Only the attribute that is joined is written, so an item's others may be null.
        let attribute = Kwargs::from_iter([("attribute", attribute)]);
        refuse_nulls(&built_in.apply_filter("map", &[items.clone(), attribute.into()])?)?;
    } else {
        arguments.iter().try_for_each(refuse_nulls)?;
    }
    let result = built_in.apply_filter(name, arguments)?;
    state.consume_fuel(built_in.fuel_levels().map_or(0, |(consumed, _)| consumed))?;
    Ok(result)
}

/// Returns the argument `attribute` of `join`, which is given by name or comes second.
fn joined_attribute(arguments: &[Value]) -> Option<Value> {
    let named = arguments.last().filter(|last| last.is_kwargs());
    let named = named.and_then(|named| named.get_attr("attribute").ok());
    let second = arguments.get(1).filter(|second| !second.is_kwargs()).cloned();
    second.or(named).filter(|attribute| attribute.as_str().is_some())
}

/// Returns the filters that turn `a ~ b` into `a|_not_null ~ b|_not_null`.
pub fn guard_concatenations(tokens: &[Token]) -> AddedFilters {
    let mut operand_ends = BTreeSet::new();
    for index in (1..tokens.len()).filter(|&index| tokens[index].text == "~") {
        operand_ends.insert(tokens[index - 1].end);
        operand_ends.extend(operand_end(&tokens[index + 1..]));
    }
    operand_ends.into_iter().map(|end| (end, NOT_NULL_FILTER)).collect()
}
