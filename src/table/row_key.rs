//! Decides when two rows are about the same thing, so that they can be excluded, grouped or paired.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Row, Table, cell};
use crate::text::quoted;

/// The sets of columns that usually identify the problem in a row, in order of preference.
const DEFAULT_KEY_COLUMNS: [&[&str]; 5] =
    [&["nums", "target"], &["question"], &["prompt"], &["messages"], &["text"]];

/// The columns in which two problems may differ, although their default keys are equal.
pub const CONTEXT_COLUMNS: [&str; 5] = ["prompt", "choices", "context", "system", "tools"];

/// A hash of a row's values in some columns. Rows with equal keys count as the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RowKey(pub [u8; 16]);

impl RowKey {
    /// Fails if a column is missing, or if all are null. With no columns, every row has the same key.
    pub fn from_row(row: &Row, columns: &[String]) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        for column in columns {
            let text = canonical_text(column, cell::required(row, column)?);
            hasher.update(&(text.len() as u64).to_le_bytes()).update(text.as_bytes());
        }
        let mut bytes = [0; 16];
        hasher.finalize_xof().fill(&mut bytes);
        ensure!(
            columns.is_empty() || columns.iter().any(|column| !row[column].is_null()),
            "it has no value for {}, so it cannot be told from other rows; filter such rows out, \
             or match on other columns",
            quoted(columns)
        );
        Ok(Self(bytes))
    }

    /// Hashes the values as they are, of those of `columns` that the row has.
    pub fn from_exact_values<'a>(row: &Row, columns: impl IntoIterator<Item = &'a str>) -> Self {
        let mut hasher = blake3::Hasher::new();
        for column in columns {
            let text = cell::optional(row, column).map(Value::to_string).unwrap_or_default();
            hasher.update(text.as_bytes()).update(b"\n");
        }
        let mut bytes = [0; 16];
        hasher.finalize_xof().fill(&mut bytes);
        Self(bytes)
    }
}

/// Returns the problem of a row that may be one of several samples, as `model.generate` writes them.
pub fn problem_of_sample(row: &Row) -> Option<RowKey> {
    cell::optional(row, "sample")?;
    // A `question` may be the same for problems whose prompts differ, so every usual column counts.
    let usual = DEFAULT_KEY_COLUMNS.into_iter().filter(|names| has_columns(row, names)).flatten();
    let context = CONTEXT_COLUMNS.iter().filter(|name| row.contains_key(**name));
    let columns: Vec<String> = usual.chain(context).map(|&name| name.to_owned()).collect();
    RowKey::from_row(row, &columns).ok().filter(|_| !columns.is_empty())
}

fn has_columns(row: &Row, names: &[&str]) -> bool {
    names.iter().all(|name| row.contains_key(*name))
}

/// Returns the columns to make keys from: `chosen` if it is not empty, and otherwise the first default
/// set that the first row of every table has.
pub fn key_columns(chosen: &[String], tables: &[&Table]) -> Result<Vec<String>> {
    if !chosen.is_empty() {
        return Ok(chosen.to_vec());
    }
    let first_rows =
        tables.iter().filter_map(|table| table.first().transpose()).collect::<Result<Vec<_>>>()?;
    let is_in_every_table = |names: &&[&str]| first_rows.iter().all(|row| has_columns(row, names));
    let shared = DEFAULT_KEY_COLUMNS.into_iter().find(is_in_every_table).with_context(|| {
        let names = quoted(tables.iter().map(|table| &table.name));
        format!(
            "no usual column (`nums` and `target`, `question`, `prompt`, `messages`, `text`) is in \
             all of {names}; name one that they share in `on`"
        )
    })?;
    Ok(shared.iter().map(|&name| name.to_owned()).collect())
}

/// Returns the text that is hashed for a value. It is the same for `4`, `4.0` and `"4"`, because file
/// formats differ in which of them they give.
fn canonical_text(column: &str, value: &Value) -> String {
    // The order of a Countdown problem's numbers means nothing.
    if column == "nums"
        && let Some(mut numbers) = cell::as_integers(value)
    {
        numbers.sort_unstable();
        return format!("{numbers:?}");
    }
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Array(_) | Value::Object(_) => {
            let mut value = value.clone();
            // A final assistant message is the answer, so it is not part of the question.
            if column == "messages"
                && let Some(messages) = value.as_array_mut()
            {
                messages.pop_if(|last| last["role"] == "assistant");
            }
            value.sort_all_objects();
            value.to_string()
        }
        other => cell::display(other).into_owned(),
    }
}
