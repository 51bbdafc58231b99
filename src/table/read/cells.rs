//! The type of a CSV column. It has one only if all of its cells do: `007` or `NA` keeps it text.

use serde_json::Value;

use super::records::is_blank;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Empty,
    Number,
    Flag,
    Nested,
    Text,
}

impl Kind {
    pub fn with(self, cell: &str) -> Self {
        if self == Self::Text || is_blank(cell) {
            return self;
        }
        let own = match typed(cell) {
            Some(Value::Number(_)) => Self::Number,
            Some(Value::Bool(_)) => Self::Flag,
            Some(_) => Self::Nested,
            None => Self::Text,
        };
        if self == Self::Empty || self == own { own } else { Self::Text }
    }

    pub fn value(self, cell: &str) -> Value {
        match self {
            Self::Empty | Self::Text => cell.replace("\r\n", "\n").into(),
            _ => typed(cell).unwrap_or(Value::Null),
        }
    }
}

fn typed(cell: &str) -> Option<Value> {
    let cell = cell.trim();
    if let Some(flag) =
        [false, true].into_iter().find(|flag| cell.eq_ignore_ascii_case(&flag.to_string()))
    {
        return Some(flag.into());
    }
    match serde_json::from_str(cell).ok()? {
        Value::Null | Value::String(_) => None,
        // An id too long for an integer would lose digits as a float.
        Value::Number(number) if number.is_f64() && !cell.contains(['.', 'e', 'E']) => None,
        value => Some(value),
    }
}
