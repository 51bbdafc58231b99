//! Reads messages and tools as people store them, into the one form that chat templates expect.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::tool_calls;
use crate::table::{Row, cell};
use crate::text::shorten;

/// The fields that may hold a message's thinking, in the order in which transformers tries them.
pub const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// Each role that templates know, with its names in ShareGPT, in Gemini and in OpenAI's older API.
const ROLES: [(&str, &[&str]); 4] = [
    ("system", &[]),
    ("user", &["human"]),
    ("assistant", &["gpt", "model"]),
    ("tool", &["observation", "function"]),
];

pub fn is_assistant(message: &Value) -> bool {
    message["role"] == "assistant"
}

/// Returns whether the loss covers `message`.
pub fn is_trained(message: &Value) -> bool {
    is_assistant(message) && message["weight"] != 0
}

/// Returns a message's text, which is empty if it has none.
pub fn content(message: &Value) -> &str {
    message["content"].as_str().unwrap_or_default()
}

/// Returns the thinking that a message holds in a field of its own.
pub fn reasoning(message: &Value) -> Option<&str> {
    let mut traces = REASONING_FIELDS.iter().filter_map(|field| message[field].as_str());
    traces.clone().find(|trace| !trace.trim().is_empty()).or(traces.next())
}

/// Reads the list of messages in `column`.
pub fn read_messages(row: &Row, column: &str) -> Result<Vec<Value>> {
    let numbered = cell::list(row, column)?.iter().zip(1..);
    numbered
        .map(|(message, number)| {
            read_message(message).with_context(|| format!("message {number} of `{column}`"))
        })
        .collect()
}

/// Returns a message without null fields, whose `content` is text and whose tool calls have a map
/// of arguments. It lacks `content` only if it has tool calls or thinking.
fn read_message(message: &Value) -> Result<Value> {
    let given = message.as_object().context("it must be a map with `role` and `content`")?;
    ensure!(
        given.contains_key("role") || !given.contains_key("from"),
        "it has ShareGPT's `from` and no `role`; convert the rows with `data.format`"
    );
    let role = standard_role(&cell::text(given, "role")?);
    let mut message = given.clone();
    message.retain(|name, value| !value.is_null() && (name != "tool_calls" || *value != json!([])));

    if let Some(call) = message.shift_remove("function_call") {
        message.entry("tool_calls").or_insert(json!([call]));
    }
    if let Some(calls) = message.get_mut("tool_calls") {
        *calls = read_tool_calls(calls)?.into();
    }
    if message.contains_key("weight") {
        let weight = cell::number(&message, "weight")?;
        ensure!(weight == 0.0 || weight == 1.0, "`weight` is {weight}, and must be 0 or 1");
        message["weight"] = (weight as u8).into();
    }
    let may_lack_content = message.contains_key("tool_calls")
        || REASONING_FIELDS.iter().any(|field| message.contains_key(*field));
    if message.contains_key("content") || !may_lack_content {
        message.insert("content".to_owned(), read_content(given, &role)?.into());
    }
    message["role"] = role.into();
    Ok(message.into())
}

/// Returns the usual spelling of a role. One that is not known here is left to the template.
fn standard_role(role: &str) -> String {
    let is_named = |name: &str| name.eq_ignore_ascii_case(role.trim());
    let known = ROLES
        .iter()
        .find(|(name, aliases)| is_named(name) || aliases.iter().any(|alias| is_named(alias)));
    known.map_or(role, |(name, _)| name).to_owned()
}

/// Returns a message's `content` as text. Text parts are joined, and a tool's result may be JSON.
fn read_content(message: &Row, role: &str) -> Result<String> {
    let is_part = |part: &Value| part["type"] == "text" && part["text"].is_string();
    match cell::required(message, "content")? {
        Value::Array(parts) if !parts.is_empty() && parts.iter().all(is_part) => {
            Ok(parts.iter().filter_map(|part| part["text"].as_str()).collect())
        }
        result @ (Value::Array(_) | Value::Object(_)) if role == "tool" => {
            Ok(tool_calls::spaced_json(result))
        }
        Value::Array(parts) => {
            let kinds = parts.iter().filter_map(|part| part["type"].as_str());
            match kinds.into_iter().find(|kind| *kind != "text") {
                Some(kind) => bail!(
                    "`content` has a part of type `{}`, and only text is supported",
                    shorten(kind, 40)
                ),
                None => {
                    bail!(r#"`content` must be text, or a list of {{"type": "text", "text": …}}"#)
                }
            }
        }
        _ => Ok(cell::text(message, "content")?.into_owned()),
    }
}

fn read_tool_calls(calls: &Value) -> Result<Vec<Value>> {
    let calls = parsed(calls).context("`tool_calls`")?;
    let numbered = calls.as_array().context("`tool_calls` must be a list")?.iter().zip(1..);
    numbered
        .map(|(call, number)| read_tool_call(call).with_context(|| format!("tool call {number}")))
        .collect()
}

/// Returns a call as `{type, function: {name, arguments}}`, with any `id` that it has.
fn read_tool_call(call: &Value) -> Result<Value> {
    let mut call =
        call.as_object().context("it must be a map with `name` and `arguments`")?.clone();
    call.retain(|_, value| !value.is_null());
    if !call.contains_key("function") {
        let fields = ["name", "arguments", "parameters"].into_iter();
        let function: Row = fields.filter_map(|name| call.shift_remove_entry(name)).collect();
        call.insert("function".to_owned(), function.into());
    }
    call.entry("type").or_insert("function".into());

    let function = &mut call["function"];
    ensure!(function["name"].is_string(), "it has no `name`");
    // Llama 3 calls the arguments `parameters`.
    let parameters = function.as_object_mut().and_then(|fields| fields.shift_remove("parameters"));
    let given =
        Some(&function["arguments"]).filter(|given| !given.is_null()).or(parameters.as_ref());
    let arguments = match given.unwrap_or(&Value::Null) {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        arguments => parsed(arguments).context("`arguments`")?.into_owned(),
    };
    ensure!(arguments.is_object(), "`arguments` must be a map from names to values");
    function["arguments"] = arguments;
    Ok(call.into())
}

/// Reads the column `tools`, which is a list of JSON schemas, or text that spells one.
pub fn read_tools(row: &Row) -> Result<Vec<Value>> {
    let Some(tools) = read_json_column(row, "tools")? else { return Ok(vec![]) };
    let numbered =
        tools.as_array().context("`tools` must be a list of JSON schemas")?.iter().zip(1..);
    let read_tool = |(tool, number): (&Value, usize)| {
        let mut tool = parsed(tool).with_context(|| format!("tool {number}"))?.into_owned();
        ensure!(tool.is_object(), "tool {number} of `tools` must be a JSON schema, which is a map");
        remove_filler_nulls(&mut tool);
        Ok(tool)
    };
    numbered.map(read_tool).collect()
}

/// Reads the column `chat_template_kwargs`, which is a map, or text that spells one.
pub fn read_template_kwargs(row: &Row) -> Result<Row> {
    let Some(kwargs) = read_json_column(row, "chat_template_kwargs")? else {
        return Ok(Row::new());
    };
    let mut kwargs = (kwargs.as_object().cloned())
        .context("`chat_template_kwargs` must be a map, such as {\"enable_thinking\": false}")?;
    kwargs.retain(|_, value| !value.is_null());
    check_template_kwargs(&kwargs)?;
    Ok(kwargs)
}

/// Fails on a value such as `no` or 0 for `enable_thinking`, which templates would take for true.
pub fn check_template_kwargs(kwargs: &Row) -> Result<()> {
    if let Some(value) = kwargs.get("enable_thinking") {
        ensure!(value.is_boolean(), "`enable_thinking` is {value}, and must be true or false");
    }
    Ok(())
}

/// Removes the null arguments that a call's tool does not have. Parquet gives every call the
/// arguments of all the others.
pub fn remove_filler_arguments(messages: &mut [Value], tools: &[Value]) {
    for function in tool_calls::functions_mut(messages) {
        let mut schemas = tools.iter().map(|tool| tool.get("function").unwrap_or(tool));
        if let Some(schema) = schemas.find(|schema| schema["name"] == function["name"])
            && let Some(arguments) = function["arguments"].as_object_mut()
        {
            let declared = &schema["parameters"]["properties"];
            arguments.retain(|name, value| !value.is_null() || declared.get(name).is_some());
        }
    }
}

/// Returns a column's value, or `None` if it is missing or blank.
fn read_json_column<'a>(row: &'a Row, column: &str) -> Result<Option<Cow<'a, Value>>> {
    if cell::is_blank(row, column) {
        return Ok(None);
    }
    let value = parsed(&row[column]).with_context(|| format!("`{column}`"))?;
    Ok(Some(value).filter(|value| !value.is_null()))
}

/// Parses a string as JSON, and returns any other value as it is.
fn parsed(value: &Value) -> Result<Cow<'_, Value>> {
    Ok(match value {
        Value::String(text) => {
            Cow::Owned(serde_json::from_str(text).context("it is text that is not valid JSON")?)
        }
        other => Cow::Borrowed(other),
    })
}

/// Removes the nulls with which Parquet gives every schema the fields of all the others. Only
/// `default` and `const` can be null in a schema.
fn remove_filler_nulls(schema: &mut Value) {
    match schema {
        Value::Array(items) => items.iter_mut().for_each(remove_filler_nulls),
        Value::Object(fields) => {
            fields.retain(|name, value| !value.is_null() || name == "default" || name == "const");
            fields.values_mut().for_each(remove_filler_nulls);
        }
        _ => {}
    }
}
