//! Names groups of rows by their values, joined with `/`, and keeps two groups from sharing a name.

use std::collections::HashMap;

use anyhow::{Result, ensure};

use super::{Row, cell};

/// The values of the group that has each name.
#[derive(Default)]
pub struct GroupNames(HashMap<String, Vec<String>>);

impl GroupNames {
    /// Names the group of `row`, or returns `None` if there are no `columns`.
    pub fn of_row(&mut self, row: &Row, columns: &[String]) -> Result<Option<String>> {
        let value = |column: &String| Ok(cell::display(cell::required(row, column)?).into_owned());
        let values: Vec<String> = columns.iter().map(value).collect::<Result<_>>()?;
        (!values.is_empty()).then(|| self.of_values(&values)).transpose()
    }

    pub fn of_values(&mut self, values: &[String]) -> Result<String> {
        let name = values.join("/");
        let owner = self.0.entry(name.clone()).or_insert_with(|| values.to_vec());
        ensure!(
            owner == values,
            "the groups {owner:?} and {values:?} would both be called `{name}`; replace the `/` in \
             those values, with `data.map`"
        );
        Ok(name)
    }
}
