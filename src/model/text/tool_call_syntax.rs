//! Reads one tool call in the two syntaxes that are not JSON: those of Qwen3.5 and of Gemma 4.

use serde_json::{Map, Value};

use super::tool_calls::{GEMMA_QUOTE, ToolCall};

/// Reads `<function=NAME>`, then `<parameter=KEY>VALUE</parameter>` for each argument, and then
/// `</function>`.
pub fn from_xml(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let inner = body.trim().strip_prefix("<function=")?.strip_suffix("</function>")?;
    let (name, mut rest) = inner.split_once('>')?;
    let mut functions = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
    let function = functions.find(|function| function["name"] == name).unwrap_or(&Value::Null);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (text, after_value) = after_key.split_once("</parameter>")?;
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments
            .insert(key.to_owned(), xml_value(text, &function["parameters"]["properties"][key]));
        rest = after_value;
    }
    Some(ToolCall { name: name.to_owned(), arguments: arguments.into() })
}

/// Strings have no quotes, so only the parameter's `schema` can tell `"12"` from `12`. Without one,
/// whatever reads as JSON or as one of Python's constants is taken for that.
fn xml_value(text: &str, schema: &Value) -> Value {
    let types =
        schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let allows = |name: &str| types.iter().any(|allowed| allowed == name);
    match text {
        "None" | "null" if allows("null") || !allows("string") => Value::Null,
        _ if allows("string") => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
    }
}

/// Reads `call:NAME{KEY:VALUE,…}`, which is JSON but for bare keys and other quotes.
pub fn from_gemma(body: &str) -> Option<ToolCall> {
    let call = body.trim().strip_prefix("call:")?;
    let (name, arguments) = call.split_at(call.find('{')?);
    let mut json = String::new();
    for (index, part) in arguments.split(GEMMA_QUOTE).enumerate() {
        if index % 2 == 1 {
            json += &Value::from(part).to_string();
            continue;
        }
        for piece in part.split_inclusive(['{', '[', ',', ':']) {
            match piece.strip_suffix(':').map(str::trim).filter(|key| !key.is_empty()) {
                Some(key) => json += &format!("{}:", Value::from(key)),
                None => json += piece,
            }
        }
    }
    Some(ToolCall { name: name.to_owned(), arguments: serde_json::from_str(&json).ok()? })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::super::tool_calls::from_text;
    use super::*;

    fn read(text: &str, tools: &[Value]) -> Option<Value> {
        Some(
            from_text(text, tools)?.iter().map(|call| json!([call.name, call.arguments])).collect(),
        )
    }

    #[test]
    fn an_xml_call_takes_its_types_from_its_tool() {
        let parameters =
            [("zip", "94103"), ("n", "2"), ("note", "a\n<b>"), ("on", "True"), ("at", "[1]")]
                .map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n"));
        let text = format!(
            "Hm.\n<tool_call>\n<function=f>\n{}</function>\n</tool_call>",
            parameters.concat()
        );
        let tool = json!({"function": {"name": "f", "parameters": {"properties": {"zip": {"type": "string"}}}}});
        let expected = |zip: Value| {
            Some(json!([["f", {"zip": zip, "n": 2, "note": "a\n<b>", "on": true, "at": [1]}]]))
        };
        assert_eq!(read(&text, &[tool]), expected(json!("94103")));
        assert_eq!(read(&text, &[]), expected(json!(94103)));
        assert_eq!(read(&text.replace("</function>", ""), &[]), None);
    }

    #[test]
    fn a_gemma_call_is_read_as_json() {
        let text = r#"<|tool_call>call:f{q:<|"|>a:"b",{<|"|>,at:{<|"|>x<|"|>:[1,true],y:null}}<tool_call|><|tool_call>call:g{}<tool_call|>"#;
        let first = json!({"q": "a:\"b\",{", "at": {"x": [1, true], "y": null}});
        assert_eq!(read(text, &[]), Some(json!([["f", first], ["g", {}]])));
        assert_eq!(read("<|tool_call>call:f{q:<tool_call|>", &[]), None);
    }
}
