//! Gives a row's columns to a template as its variables.

use std::sync::Arc;

use minijinja::Value;
use minijinja::value::{Object, Serde};

use crate::table::Row;

/// A template reads only a few variables, so searching a list costs less than building a map.
#[derive(Debug)]
struct Columns(Vec<(Value, Value)>);

impl Object for Columns {
    fn get_value(self: &Arc<Self>, key: &Value) -> Option<Value> {
        self.get_value_by_str(key.as_str()?)
    }

    fn get_value_by_str(self: &Arc<Self>, key: &str) -> Option<Value> {
        self.0.iter().find(|(name, _)| name.as_str() == Some(key)).map(|(_, value)| value.clone())
    }
}

pub fn context_of(row: &Row) -> Value {
    let columns = row.iter().map(|(name, value)| (name.as_str().into(), Serde(value).into()));
    Value::from_object(Columns(columns.collect()))
}
