//! The arms that `eval.compare` and `select.best` gather, in groups that differ only in the axes of `over`.

use crate::engine::InputEdge;
use crate::ops::prelude::*;
use crate::text::suggest;

/// What names a group: as columns, and as the parts of a metric's name.
#[derive(Default)]
pub struct Heading {
    pub columns: Row,
    pub parts: Vec<String>,
}

impl Heading {
    /// Where an input lists several stages, `column` says which one this is.
    pub fn of(wire: &InputEdge, all: &[&InputEdge], column: &str, over: &[String]) -> Self {
        let title = all.last().is_some_and(|last| last.position > 0).then(|| wire.title.clone());
        let arm = wire.gathered.only(|axis| over.iter().all(|name| name != axis));
        let first = title.clone().map(|title| (column.to_owned(), title.into()));
        Self {
            columns: first.into_iter().chain(arm.columns()).collect(),
            parts: title.into_iter().chain(arm.parts()).collect(),
        }
    }

    pub fn name(&self) -> String {
        self.parts.join("/")
    }
}

/// `own` are the columns that the operator writes beside those of the axes.
pub fn check(checker: &mut ParamChecker, over: &[String], own: &[&str]) {
    let Some(axes) = checker.axes("results").map(|axes| axes.concat()) else { return };
    for name in over.iter().filter(|name| !axes.contains(name)) {
        let hint = match axes.is_empty() {
            true => "it averages an axis of a `matrix`, and none is gathered here".to_owned(),
            false => suggest(name, indexmap::IndexSet::<&String>::from_iter(&axes)),
        };
        checker.fail("over", format!("`results` has no axis `{name}`"), hint);
    }
    if let Some(axis) =
        axes.iter().find(|axis| own.contains(&axis.as_str()) && !over.contains(axis))
    {
        let message = format!("the axis `{axis}` has the name of a column that this stage writes");
        checker.fail_input("results", message, "rename the axis");
    }
}
