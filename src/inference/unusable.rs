//! Reports the rows for which a model's reply could not be used.

use serde::Serialize;
use serde_json::json;

use crate::engine::Job;
use crate::table::Row;
use crate::text::counted;

/// Counts the rows whose `column` is null because a reply was of no use.
pub fn count_unusable<'a>(
    job: &mut Job,
    column: &str,
    faults: impl IntoIterator<Item = Option<&'a String>>,
) {
    let all = Vec::from_iter(faults);
    let faults = Vec::from_iter(all.iter().flatten());
    job.metric("unusable", faults.len() as f64);
    if let Some(first) = faults.first() {
        let rows = counted(faults.len(), "row");
        job.note(format!(
            "{rows} of {} got no `{column}`, as `{column}_error` says: {first}",
            all.len()
        ));
    }
}

/// `NAME` and `NAME_error`, one of which is null.
pub fn value_or_error_columns<T: Serialize>(column: &str, value: &Result<T, String>) -> Row {
    let (value, error) = (json!(value.as_ref().ok()), json!(value.as_ref().err()));
    Row::from_iter([(column.to_owned(), value), (format!("{column}_error"), error)])
}
