//! Infers the type of a CSV column, and converts its cells to that type.

use serde_json::Value;

use super::records::is_blank;

/// The type that all the non-blank cells of a column share. One `007` or `NA` makes a column text.
#[derive(Clone, Copy, PartialEq)]
pub enum ColumnType {
    /// Every cell so far is blank.
    Empty,
    Number,
    Boolean,
    /// The cells are JSON arrays or objects.
    Nested,
    Text,
}

impl ColumnType {
    /// Returns the type of a column that has had this type so far, and also holds `cell`.
    pub fn widen(self, cell: &str) -> Self {
        if self == Self::Text || is_blank(cell) {
            return self;
        }
        let cell_type = match parse_non_text(cell) {
            Some(Value::Number(_)) => Self::Number,
            Some(Value::Bool(_)) => Self::Boolean,
            Some(_) => Self::Nested,
            None => Self::Text,
        };
        if self == Self::Empty || self == cell_type { cell_type } else { Self::Text }
    }

    /// Converts a cell of this column. A blank cell becomes null, unless the column is text.
    pub fn parse(self, cell: &str) -> Value {
        match self {
            Self::Empty | Self::Text => cell.replace("\r\n", "\n").into(),
            _ => parse_non_text(cell).unwrap_or(Value::Null),
        }
    }
}

/// Returns the boolean, number, array or object that `cell` spells, if it spells one.
fn parse_non_text(cell: &str) -> Option<Value> {
    let cell = cell.trim();
    if cell.eq_ignore_ascii_case("false") {
        return Some(false.into());
    }
    if cell.eq_ignore_ascii_case("true") {
        return Some(true.into());
    }
    match serde_json::from_str(cell).ok()? {
        Value::Null | Value::String(_) => None,
        // An id too long for an integer would lose digits as a float.
        Value::Number(number) if number.is_f64() && !cell.contains(['.', 'e', 'E']) => None,
        value => Some(value),
    }
}
