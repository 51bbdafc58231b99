//! When two rows are about the same thing: for excluding, grouping and pairing them.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::{Row, Table, cell};
use crate::text::quoted;

/// The columns that say which problem a row is about, in order of preference.
const USUAL: [&[&str]; 5] =
    [&["nums", "target"], &["question"], &["prompt"], &["messages"], &["text"]];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct RowKey(pub [u8; 16]);

impl RowKey {
    pub fn of(row: &Row, columns: &[String]) -> Result<Self> {
        let mut hasher = blake3::Hasher::new();
        for column in columns {
            let text = canonical(column, cell::any(row, column)?);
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
}

/// `chosen` if it names any columns, and otherwise the first usual ones that all of `tables` have.
pub fn columns(chosen: &[String], tables: &[&Table]) -> Result<Vec<String>> {
    if !chosen.is_empty() {
        return Ok(chosen.to_vec());
    }
    let firsts =
        tables.iter().filter_map(|table| table.first().transpose()).collect::<Result<Vec<_>>>()?;
    let shared =
        |names: &&[&str]| firsts.iter().all(|row| names.iter().all(|name| row.contains_key(*name)));
    let found = USUAL.into_iter().find(shared).with_context(|| {
        let names = quoted(tables.iter().map(|table| &table.name));
        format!(
            "no usual column (`nums` and `target`, `question`, `prompt`, `messages`, `text`) is in \
             all of {names}; name one that they share in `on`"
        )
    })?;
    Ok(found.iter().map(|&name| name.to_owned()).collect())
}

/// One text for `4`, `4.0` and `"4"`, since formats differ in which of them they give.
fn canonical(column: &str, value: &Value) -> String {
    // The order of a Countdown problem's numbers means nothing.
    if let Some(mut numbers) = (column == "nums").then(|| cell::as_integers(value)).flatten() {
        numbers.sort_unstable();
        return format!("{numbers:?}");
    }
    match value {
        Value::Number(number) if number.is_f64() => number.as_f64().unwrap_or_default().to_string(),
        Value::Array(_) | Value::Object(_) => {
            let mut value = value.clone();
            // The last reply is an answer, and no part of the question.
            if let Some(turns) = value.as_array_mut().filter(|_| column == "messages") {
                turns.pop_if(|last| last["role"] == "assistant");
            }
            value.sort_all_objects();
            value.to_string()
        }
        other => cell::display(other).into_owned(),
    }
}
