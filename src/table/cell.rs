//! One column of one row, as the type that an operator needs.

use std::borrow::Cow;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::Row;
use crate::text::{shorten, suggest};

/// A column's value, unless it is missing or null.
pub fn optional<'a>(row: &'a Row, column: &str) -> Option<&'a Value> {
    row.get(column).filter(|value| !value.is_null())
}

/// A column's value, which may be null.
pub fn any<'a>(row: &'a Row, column: &str) -> Result<&'a Value> {
    row.get(column)
        .with_context(|| format!("there is no column `{column}`; {}", suggest(column, row.keys())))
}

/// A number or a boolean is read as the text that spells it.
pub fn text<'a>(row: &'a Row, column: &str) -> Result<Cow<'a, str>> {
    match any(row, column)? {
        value @ (Value::Null | Value::Array(_) | Value::Object(_)) => wrong(column, value, "text"),
        value => Ok(display(value)),
    }
}

/// A boolean is read as 0 or 1, and text as the number that it spells.
pub fn number(row: &Row, column: &str) -> Result<f64> {
    let value = any(row, column)?;
    as_number(value).map_or_else(|| wrong(column, value, "a number"), Ok)
}

/// A number in a column that must be there, but may be null.
pub fn nullable_number(row: &Row, column: &str) -> Result<Option<f64>> {
    (!any(row, column)?.is_null()).then(|| number(row, column)).transpose()
}

pub fn integer(row: &Row, column: &str) -> Result<i64> {
    let value = any(row, column)?;
    as_integer(value).map_or_else(|| wrong(column, value, "a whole number"), Ok)
}

pub fn integers(row: &Row, column: &str) -> Result<Vec<i64>> {
    let value = any(row, column)?;
    as_integers(value)
        .map_or_else(|| wrong(column, value, "a list of whole numbers, such as [3, 5, 7]"), Ok)
}

pub fn list<'a>(row: &'a Row, column: &str) -> Result<&'a [Value]> {
    match any(row, column)? {
        Value::Array(items) => Ok(items),
        value => wrong(column, value, "a list"),
    }
}

/// The values of `columns`, joined by `/`.
pub fn label(row: &Row, columns: &[String]) -> Result<String> {
    Ok(columns
        .iter()
        .map(|column| any(row, column).map(display))
        .collect::<Result<Vec<_>>>()?
        .join("/"))
}

/// `row` with the columns of `added`, each of which replaces its namesake.
pub fn with(row: &Row, added: Value) -> Result<Row> {
    Ok(row.clone().into_iter().chain(super::to_row(added)?).collect())
}

/// Text as it is, null as nothing, and anything else as JSON.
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
    let exact = |number: &f64| number.fract() == 0.0 && number.abs() < 2f64.powi(53);
    value.as_i64().or_else(|| as_number(value).filter(exact).map(|number| number as i64))
}

pub fn as_integers(value: &Value) -> Option<Vec<i64>> {
    let Some(text) = value.as_str() else {
        return value.as_array()?.iter().map(as_integer).collect();
    };
    // As JSON, NumPy or a person spells a list.
    let items = text.split(|c: char| c.is_whitespace() || "[](),".contains(c));
    items.filter(|item| !item.is_empty()).map(|item| as_integer(&item.into())).collect()
}

fn wrong<T>(column: &str, value: &Value, wanted: &str) -> Result<T> {
    bail!("`{column}` is {}, and must be {wanted}", shorten(&value.to_string(), 60))
}
