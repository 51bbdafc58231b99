//! Reads one cell of a row as the type that an operator needs, with errors that name the column.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::Row;
use crate::text::{shorten, suggest};

/// Returns a column's value, or `None` if it is missing or null.
pub fn optional<'a>(row: &'a Row, column: &str) -> Option<&'a Value> {
    row.get(column).filter(|value| !value.is_null())
}

/// Returns whether a column is missing, null, or text that is all whitespace.
pub fn is_blank(row: &Row, column: &str) -> bool {
    optional(row, column)
        .is_none_or(|value| value.as_str().is_some_and(|text| text.trim().is_empty()))
}

/// Returns whether a column holds something: it is not blank, an empty list or an empty map.
pub fn is_given(row: &Row, column: &str) -> bool {
    !is_blank(row, column)
        && match &row[column] {
            Value::Array(items) => !items.is_empty(),
            Value::Object(map) => !map.is_empty(),
            value => value != "[]" && value != "{}",
        }
}

/// Returns a column's value, which may be null. It fails if the column is missing.
pub fn required<'a>(row: &'a Row, column: &str) -> Result<&'a Value> {
    row.get(column)
        .with_context(|| format!("there is no column `{column}`; {}", suggest(column, row.keys())))
}

/// Reads a column as text. A number or a boolean gives the text that spells it.
pub fn text<'a>(row: &'a Row, column: &str) -> Result<Cow<'a, str>> {
    match required(row, column)? {
        value @ (Value::Null | Value::Array(_) | Value::Object(_)) => {
            type_error(column, value, "text")
        }
        value => Ok(display(value)),
    }
}

/// Reads a column as a number. A boolean gives 0 or 1, and text gives the number that it spells.
pub fn number(row: &Row, column: &str) -> Result<f64> {
    let value = required(row, column)?;
    as_number(value).map_or_else(|| type_error(column, value, "a number"), Ok)
}

/// Reads a number from a column that must be there, but may be null.
pub fn nullable_number(row: &Row, column: &str) -> Result<Option<f64>> {
    match required(row, column)? {
        Value::Null => Ok(None),
        _ => number(row, column).map(Some),
    }
}

pub fn integer(row: &Row, column: &str) -> Result<i64> {
    let value = required(row, column)?;
    as_integer(value).map_or_else(|| type_error(column, value, "a whole number"), Ok)
}

pub fn integers(row: &Row, column: &str) -> Result<Vec<i64>> {
    let value = required(row, column)?;
    as_integers(value)
        .map_or_else(|| type_error(column, value, "a list of whole numbers, such as [3, 5, 7]"), Ok)
}

pub fn list<'a>(row: &'a Row, column: &str) -> Result<&'a [Value]> {
    match required(row, column)? {
        Value::Array(items) => Ok(items),
        value => type_error(column, value, "a list"),
    }
}

/// Joins the values of `columns` with `/`, to name the row's group.
pub fn group_label(row: &Row, columns: &[String]) -> Result<String> {
    let values: Result<Vec<_>> =
        columns.iter().map(|column| required(row, column).map(display)).collect();
    Ok(values?.join("/"))
}

/// Returns a copy of `row` with the columns of `added`, which replace any of the same name.
pub fn with_columns(row: &Row, added: Value) -> Result<Row> {
    Ok(row.clone().into_iter().chain(super::to_row(added)?).collect())
}

/// Shows text as it is, null as an empty string, and anything else as JSON.
pub fn display(value: &Value) -> Cow<'_, str> {
    match value {
        Value::String(text) => text.into(),
        Value::Null => "".into(),
        other => other.to_string().into(),
    }
}

fn as_number(value: &Value) -> Option<f64> {
    match value {
        Value::Bool(flag) => Some(f64::from(u8::from(*flag))),
        Value::String(text) => text.trim().parse().ok().filter(|number: &f64| number.is_finite()),
        other => other.as_f64(),
    }
}

fn as_integer(value: &Value) -> Option<i64> {
    let is_exact_integer = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    value.as_i64().or_else(|| as_number(value).filter(is_exact_integer).map(|number| number as i64))
}

/// Reads a list of whole numbers, or text that spells one, such as `[3, 5]`, `[3 5]` or `3, 5`.
pub fn as_integers(value: &Value) -> Option<Vec<i64>> {
    let Some(text) = value.as_str() else {
        return value.as_array()?.iter().map(as_integer).collect();
    };
    let items = text.split(|c: char| c.is_whitespace() || "[](),".contains(c));
    items.filter(|item| !item.is_empty()).map(|item| as_integer(&item.into())).collect()
}

fn type_error<T>(column: &str, value: &Value, expected: &str) -> Result<T> {
    bail!("`{column}` is {}, and must be {expected}", shorten(&value.to_string(), 60))
}
