//! Writes JSON exactly as Python's `json.dumps` does, which is what the `tojson` filter calls.

use serde_json::Value;

/// The arguments of `json.dumps`.
#[derive(Default)]
pub struct JsonStyle {
    pub ensure_ascii: bool,
    /// With an indent, each item is on a line of its own.
    pub indent: Option<String>,
    /// What follows an item, and what follows a key.
    pub separators: Option<(String, String)>,
    pub sort_keys: bool,
}

impl JsonStyle {
    pub fn dumps(&self, value: &Value) -> String {
        self.write_value(value, 0)
    }

    fn write_value(&self, value: &Value, depth: usize) -> String {
        match value {
            Value::String(text) => self.write_string(text),
            Value::Number(number) if number.is_f64() => float_repr(number.as_f64().unwrap_or(0.0)),
            Value::Array(items) => {
                let items = items.iter().map(|item| self.write_value(item, depth + 1));
                format!("[{}]", self.join_items(items.collect(), depth))
            }
            Value::Object(map) => {
                let colon = self.separators.as_ref().map_or(": ", |(_, colon)| colon);
                let mut entries: Vec<_> = map.iter().collect();
                if self.sort_keys {
                    entries.sort_by_key(|(key, _)| *key);
                }
                let entries = entries.into_iter().map(|(key, item)| {
                    format!(
                        "{}{colon}{}",
                        self.write_string(key),
                        self.write_value(item, depth + 1)
                    )
                });
                format!("{{{}}}", self.join_items(entries.collect(), depth))
            }
            other => other.to_string(),
        }
    }

    fn join_items(&self, items: Vec<String>, depth: usize) -> String {
        let default_comma = if self.indent.is_some() { "," } else { ", " };
        let comma = self.separators.as_ref().map_or(default_comma, |(comma, _)| comma);
        match &self.indent {
            Some(indent) if !items.is_empty() => {
                let line_start = format!("\n{}", indent.repeat(depth + 1));
                let lines = items.join(&format!("{comma}{line_start}"));
                format!("{line_start}{lines}\n{}", indent.repeat(depth))
            }
            _ => items.join(comma),
        }
    }

    fn write_string(&self, text: &str) -> String {
        let quoted = Value::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let mut escaped = String::new();
        for character in quoted.chars() {
            if character < '\x7f' || character == super::TOKEN_BREAK {
                escaped.push(character);
            } else {
                let mut units = [0; 2];
                let units = character.encode_utf16(&mut units).iter();
                escaped.extend(units.map(|unit| format!("\\u{unit:04x}")));
            }
        }
        escaped
    }
}

/// Writes a float as Python does, whose exponents have a sign and at least two digits.
pub fn float_repr(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
