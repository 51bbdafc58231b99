use std::collections::BTreeMap;

use crate::ops::prelude::*;
use crate::table::template::Shape;

/// Adds columns that are computed from each row.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Map {
    /// Names to Jinja templates, which read the input row. A lone `{{ … }}` keeps its type. A list or a map may hold templates.
    columns: BTreeMap<String, Value>,
    /// The input's columns to keep beside the new ones. Unset, all are kept.
    keep: Option<Vec<String>>,
}

impl Operator for Map {
    fn spec() -> OperatorSpec {
        OperatorSpec::new("data.map", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut ParamChecker) {
        for (name, value) in &self.columns {
            if let Err(error) = Shape::new(value) {
                checker.fail(
                    &format!("columns.{name}"),
                    error.to_string(),
                    "a template looks like \"Make {{ target }}\"",
                );
            }
            let inner =
                value.as_object().filter(|map| map.len() == 1).and_then(|map| map.values().next());
            if inner.is_some_and(Value::is_null) {
                checker.fail(
                    &format!("columns.{name}"),
                    "YAML reads this as a map",
                    "put the template in quotes",
                );
            }
        }
    }

    fn run(&self, job: &mut Job) -> Result<()> {
        let shapes = self.columns.values().map(Shape::new).collect::<Result<Vec<_>>>()?;
        let map = |mut row: Row| {
            let added = self.columns.keys().zip(&shapes).map(|(name, shape)| {
                let value =
                    shape.value(&row).with_context(|| format!("the template of `{name}`"))?;
                Ok((name.clone(), value))
            });
            let added = added.collect::<Result<Row>>()?;
            row.extend(added);
            if let Some(keep) = &self.keep {
                keep.iter().try_for_each(|name| cell::any(&row, name).map(drop))?;
                row.retain(|name, _| keep.contains(name) || self.columns.contains_key(name));
            }
            Ok(row)
        };
        job.write("data", job.table("data")?.map(map)?).map(drop)
    }
}
