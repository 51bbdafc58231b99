use std::collections::BTreeMap;

use crate::ops::prelude::*;
use crate::table::template::Template;

/// Adds columns that are computed from each row.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Map {
    /// Names to Jinja templates, which read the input row. A lone `{{ … }}` keeps its type, and what is not text is a constant.
    columns: BTreeMap<String, Value>,
    /// The input's columns to keep beside the new ones. Unset, all are kept.
    keep: Option<Vec<String>>,
}

impl Operator for Map {
    fn spec() -> Spec {
        Spec::new("data.map", [TABLE.input("data")], [TABLE.output("data")])
    }

    fn check(&self, checker: &mut Checker) {
        for (name, value) in &self.columns {
            if let Some(Err(error)) = value.as_str().map(Template::new) {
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
        let templates = self
            .columns
            .values()
            .map(|value| value.as_str().map(Template::new).transpose())
            .collect::<Result<Vec<_>>>()?;
        let map = |mut row: Row| {
            let added = self.columns.iter().zip(&templates).map(|((name, constant), template)| {
                let value = template
                    .as_ref()
                    .map_or_else(|| Ok(constant.clone()), |template| template.value(&row));
                Ok((name.clone(), value.with_context(|| format!("the template of `{name}`"))?))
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
