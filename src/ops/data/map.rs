//! `data.map` computes new columns with Jinja templates.

use std::collections::BTreeMap;

use crate::engine::Source;
use crate::ops::prelude::*;
use crate::table::rewrite::RowEdit;
use crate::table::template::{NestedTemplate, has_comparison, may_stringify_null};

/// Adds columns that are computed from each row.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DataMap {
    /// A map from column names to Jinja templates, which read the input row. A lone `{{ … }}` keeps
    /// its value's type. Lists and maps may contain templates.
    columns: BTreeMap<String, Value>,
    /// The input columns to keep beside the new ones. Defaults to all of them.
    keep: Option<Vec<String>>,
}

impl Operator for DataMap {
    fn spec() -> OperatorSpec {
        let spec = OperatorSpec::new("data.map", [TABLE.input("data")], [TABLE.output("data")]);
        OperatorSpec { version: 3, ..spec }
    }

    /// Version 1 let a text filter write a null as `None`. Version 2 let `<` and `>` compare a text
    /// with a number, and left the order of a map's entries out of the cache key.
    fn unchanged_since(&self, _: &dyn Fn(&str) -> bool) -> Option<u32> {
        let columns = json!(self.columns);
        let version = if may_stringify_null(&columns.to_string()) { 2 } else { 1 };
        (!has_comparison(&columns) && self.map_order().is_none()).then_some(version)
    }

    fn map_order(&self) -> Option<String> {
        let mut orders = vec![];
        self.columns.values().for_each(|value| list_key_orders(value, &mut orders));
        (!orders.is_empty()).then(|| json!(orders).to_string())
    }

    fn check(&self, checker: &mut ParamChecker) {
        for (name, value) in &self.columns {
            let parameter = format!("columns.{name}");
            if let Err(error) = NestedTemplate::new(value) {
                let hint = "a template looks like \"Make {{ target }}\"";
                checker.fail(&parameter, error.to_string(), hint);
            }
            if is_unquoted_template(value) {
                checker.fail(&parameter, "YAML reads this as a map", "put the template in quotes");
            }
        }
    }

    fn is_parallel(&self, _: &[Source]) -> bool {
        true
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let templates =
            self.columns.values().map(NestedTemplate::new).collect::<Result<Vec<_>>>()?;
        // Only the columns that this text names are parsed. It names the new ones too, in case a
        // row already has them.
        let names = Vec::from_iter(self.columns.keys().map(String::as_str)).concat();
        let text = self.columns.values().fold(names, append_texts);
        job.rewrite("data", &job.table("data")?, |row| {
            let (added, replaces) = row.read_named_in(&text, |row| {
                let replaces = self.columns.keys().any(|name| row.contains_key(name));
                Ok((self.new_columns(row, &templates)?, replaces))
            })?;
            if !replaces && self.keep.is_none() {
                return Ok(RowEdit::Append(added));
            }
            self.combine(row.parse()?, added).map(RowEdit::Replace)
        })?;
        Ok(())
    }
}

impl DataMap {
    /// Renders each template, which sees no other's result. `templates` is in the order of `columns`.
    fn new_columns(&self, row: &Row, templates: &[NestedTemplate]) -> Result<Row> {
        let mut added = Row::new();
        for (name, template) in self.columns.keys().zip(templates) {
            let value =
                template.evaluate(row).with_context(|| format!("the template of `{name}`"))?;
            added.insert(name.clone(), value);
        }
        Ok(added)
    }

    /// Adds the new columns to `row`, and applies `keep`.
    fn combine(&self, mut row: Row, added: Row) -> Result<Row> {
        row.extend(added);
        if let Some(keep) = &self.keep {
            // A name in `keep` that is not a column is an error.
            for name in keep {
                cell::required(&row, name)?;
            }
            row.retain(|name, _| keep.contains(name) || self.columns.contains_key(name));
        }
        Ok(row)
    }
}

/// Appends every string within `value` to `text`.
fn append_texts(text: String, value: &Value) -> String {
    match value {
        Value::String(own) => text + own,
        Value::Array(items) => items.iter().fold(text, append_texts),
        Value::Object(map) => map.values().fold(text, append_texts),
        _ => text,
    }
}

/// Adds the keys of each map within `value` that has several.
fn list_key_orders<'a>(value: &'a Value, orders: &mut Vec<Vec<&'a String>>) {
    match value {
        Value::Array(items) => items.iter().for_each(|item| list_key_orders(item, orders)),
        Value::Object(map) => {
            orders.extend((map.len() > 1).then(|| map.keys().collect()));
            map.values().for_each(|item| list_key_orders(item, orders));
        }
        _ => {}
    }
}

/// Detects `{{ x }}` written without quotes, which YAML parses as a map with one key and no value.
fn is_unquoted_template(value: &Value) -> bool {
    value.as_object().is_some_and(|map| map.len() == 1 && map.values().all(Value::is_null))
}
