//! Reports the rows for which a model's reply could not be used.

use serde::Serialize;
use serde_json::json;

use crate::engine::Job;
use crate::table::Row;
use crate::text::counted;

/// Records the `unusable` metric, and adds a note if any row got no `column`.
/// `row_errors` has one item for each row: the reason why its reply was unusable, or `None`.
pub fn report_unusable<'a>(
    job: &mut Job,
    column: &str,
    row_errors: impl IntoIterator<Item = Option<&'a String>>,
) {
    let row_errors: Vec<Option<&String>> = row_errors.into_iter().collect();
    let errors: Vec<&String> = row_errors.iter().copied().flatten().collect();
    job.record_metric("unusable", errors.len() as f64);
    if let Some(first_error) = errors.first() {
        let rows = counted(errors.len(), "row");
        job.note(format!(
            "{rows} of {} got no `{column}`, as `{column}_error` says: {first_error}",
            row_errors.len()
        ));
    }
}

/// Returns the two columns `<column>` and `<column>_error`. One holds `result`, and the other is
/// null.
pub fn value_or_error_columns<T: Serialize>(column: &str, result: &Result<T, String>) -> Row {
    let mut row = Row::new();
    row.insert(column.to_owned(), json!(result.as_ref().ok()));
    row.insert(format!("{column}_error"), json!(result.as_ref().err()));
    row
}
