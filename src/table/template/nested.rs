//! Templates for whole JSON values, such as a list of chat messages.

use anyhow::Result;
use serde_json::Value;

use super::Template;
use crate::table::Row;

/// A JSON value in which every string, at any depth, is a template. Keys are not templates.
pub enum NestedTemplate<'a> {
    Text(Template<'a>),
    List(Vec<Self>),
    Map(Vec<(&'a String, Self)>),
    Constant(&'a Value),
}

impl<'a> NestedTemplate<'a> {
    pub fn new(value: &'a Value) -> Result<Self> {
        Ok(match value {
            Value::String(text) => Self::Text(Template::new(text)?),
            Value::Array(items) => Self::List(items.iter().map(Self::new).collect::<Result<_>>()?),
            Value::Object(map) => Self::Map(
                map.iter().map(|(key, item)| Ok((key, Self::new(item)?))).collect::<Result<_>>()?,
            ),
            constant => Self::Constant(constant),
        })
    }

    /// Returns the value with each template replaced by what it gives for `row`.
    pub fn evaluate(&self, row: &Row) -> Result<Value> {
        match self {
            Self::Text(template) => template.evaluate(row),
            Self::List(items) => items.iter().map(|item| item.evaluate(row)).collect(),
            Self::Map(map) => {
                map.iter().map(|(key, item)| Ok((*key, item.evaluate(row)?))).collect()
            }
            Self::Constant(value) => Ok((*value).clone()),
        }
    }
}
