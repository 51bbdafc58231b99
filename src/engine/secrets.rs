//! Keeps the credentials in URLs out of everything that is stored or shown to others.

use serde_json::Value;

use crate::services::http::without_secrets;

/// Removes the user, the password, the query and the fragment from every HTTP URL in `value`.
pub fn hide_secrets(value: &mut Value) {
    match value {
        Value::String(text) if text.contains(['@', '?', '#']) => *text = without_secrets(text),
        Value::Array(items) => items.iter_mut().for_each(hide_secrets),
        Value::Object(map) => map.values_mut().for_each(hide_secrets),
        _ => {}
    }
}
