//! Recognises the layouts in which pandas' `to_json` writes a whole table as one object.

use serde_json::Value;

use crate::table::Row;

/// Returns the rows of a table in the layout `columns` (the default), `index` or `split`.
pub fn rows_within(table: &Row) -> Option<Vec<Row>> {
    from_split(table).or_else(|| from_columns(table)).or_else(|| from_index(table))
}

/// Returns whether the keys of `map` are row numbers, as in pandas' usual index.
fn is_numbered(map: &Row) -> bool {
    !map.is_empty() && map.keys().all(|key| key.parse::<u64>().is_ok())
}

/// Reads `{"text": {"0": "x", "1": "y"}}`.
fn from_columns(table: &Row) -> Option<Vec<Row>> {
    let columns: Vec<&Row> = table.values().map(Value::as_object).collect::<Option<_>>()?;
    let index = columns.first().filter(|first| is_numbered(first))?;
    let row = |number: &String| -> Option<Row> {
        let cells = table.keys().zip(&columns);
        cells.map(|(name, column)| Some((name.clone(), column.get(number)?.clone()))).collect()
    };
    let has_equal_lengths = columns.iter().all(|column| column.len() == index.len());
    has_equal_lengths.then(|| index.keys().map(row).collect())?
}

/// Reads `{"0": {"text": "x"}, "1": {"text": "y"}}`.
fn from_index(table: &Row) -> Option<Vec<Row>> {
    is_numbered(table).then(|| table.values().map(|row| row.as_object().cloned()).collect())?
}

/// Reads `{"columns": ["text"], "index": [0, 1], "data": [["x"], ["y"]]}`.
fn from_split(table: &Row) -> Option<Vec<Row>> {
    let names: Vec<String> = serde_json::from_value(table.get("columns")?.clone()).ok()?;
    let row = |cells: &Value| {
        let cells = cells.as_array().filter(|cells| cells.len() == names.len())?;
        Some(names.iter().cloned().zip(cells.iter().cloned()).collect())
    };
    let has_no_other_key =
        table.keys().all(|key| ["columns", "index", "data"].contains(&key.as_str()));
    table.get("data").filter(|_| has_no_other_key)?.as_array()?.iter().map(row).collect()
}
