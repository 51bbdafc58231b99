//! Reads the tool calls that a model writes as text, and writes calls in that form.

use serde_json::{Value, json};

use super::chat_template::JsonStyle;
use super::tool_call_syntax::{from_gemma, from_xml};

pub const CALL_OPEN: &str = "<tool_call>";
pub const CALL_CLOSE: &str = "</tool_call>";
// These go around the JSON of other families' calls. Phi-4 opens them as Granite does.
pub const LLAMA_OPEN: &str = "<|python_tag|>";
pub const MISTRAL_OPEN: &str = "[TOOL_CALLS]";
pub const GRANITE_OPEN: &str = "<|tool_call|>";
pub const PHI_CLOSE: &str = "<|/tool_call|>";
pub const GEMMA_OPEN: &str = "<|tool_call>";
pub const GEMMA_CLOSE: &str = "<tool_call|>";
/// Gemma 4 puts this on both sides of a string.
pub const GEMMA_QUOTE: &str = "<|\"|>";
/// The tags with which the families start a call.
pub const OPENING_TAGS: [&str; 5] = [CALL_OPEN, LLAMA_OPEN, MISTRAL_OPEN, GRANITE_OPEN, GEMMA_OPEN];

/// A call of one tool.
pub struct ToolCall {
    pub name: String,
    pub arguments: Value,
}

impl ToolCall {
    /// Reads `{name, arguments}`. OpenAI nests that under `function` and gives the arguments as a
    /// JSON string, and Llama 3 calls them `parameters`.
    fn from_json(call: &Value) -> Option<Self> {
        let call = call.get("function").unwrap_or(call);
        let given = call.get("arguments").or(call.get("parameters"));
        let parsed = given.and_then(Value::as_str).and_then(|text| serde_json::from_str(text).ok());
        let arguments = parsed.or(given.cloned()).unwrap_or(json!({}));
        Some(Self { name: call["name"].as_str()?.to_owned(), arguments })
    }

    /// Returns the call as an entry of a message's `tool_calls`.
    pub fn to_json(&self) -> Value {
        json!({"type": "function", "function": {"name": self.name, "arguments": self.arguments}})
    }
}

/// Reads Qwen's or Gemma's blocks, or JSON that follows another family's tag or is the whole text,
/// as Llama 3 writes it. Prose makes no calls. A call that cannot be read gives `None`.
///
/// `tools` are those that the model was offered. Only Qwen's XML needs them, for its arguments' types.
pub fn from_text(text: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let read_json = |json: &str| from_json(&serde_json::from_str(json).ok()?);
    if text.contains(CALL_OPEN) {
        let read_block = |block: &str| {
            let (body, _) = block.split_once(CALL_CLOSE)?;
            read_json(body).or_else(|| Some(vec![from_xml(body, tools)?]))
        };
        let blocks: Option<Vec<_>> = text.split(CALL_OPEN).skip(1).map(read_block).collect();
        return Some(blocks?.into_iter().flatten().collect());
    }
    if text.contains(GEMMA_OPEN) {
        let read_block = |block: &str| from_gemma(block.split_once(GEMMA_CLOSE)?.0);
        return text.split(GEMMA_OPEN).skip(1).map(read_block).collect();
    }
    let text = text.trim();
    if let Some((_, json)) =
        [LLAMA_OPEN, MISTRAL_OPEN, GRANITE_OPEN].iter().find_map(|tag| text.split_once(tag))
    {
        return read_json(json.trim_end_matches(PHI_CLOSE));
    }
    // An answer may be JSON too, so a call must name a tool and its arguments.
    let has_key = |key: &str| text.contains(&format!("\"{key}\""));
    let is_call = text.starts_with(['{', '['])
        && has_key("name")
        && (has_key("arguments") || has_key("parameters"));
    if is_call { read_json(text) } else { Some(vec![]) }
}

/// Reads one call, or a list of them.
pub fn from_json(value: &Value) -> Option<Vec<ToolCall>> {
    let calls = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    calls.iter().map(ToolCall::from_json).collect()
}

/// Appends `calls` to `content` as `<tool_call>` blocks.
pub fn to_text(content: &str, calls: &[ToolCall]) -> String {
    let blocks = calls.iter().map(|ToolCall { name, arguments }| {
        let call = spaced_json(&json!({"name": name, "arguments": arguments}));
        format!("{CALL_OPEN}\n{call}\n{CALL_CLOSE}")
    });
    let content = Some(content.to_owned()).filter(|content| !content.is_empty());
    content.into_iter().chain(blocks).collect::<Vec<_>>().join("\n")
}

/// Writes JSON with the spacing of Python's `json.dumps`, which models were trained on.
pub fn spaced_json(value: &Value) -> String {
    JsonStyle::default().dumps(value)
}

/// Turns the arguments of each call in `messages` into a JSON string, as OpenAI's API has them.
pub fn stringify_arguments(messages: &mut [Value]) {
    for function in functions_mut(messages) {
        function["arguments"] = spaced_json(&function["arguments"]).into();
    }
}

/// Returns the `{name, arguments}` of each call in `messages`.
pub fn functions_mut(messages: &mut [Value]) -> impl Iterator<Item = &mut Value> {
    let lists = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls"));
    lists.filter_map(Value::as_array_mut).flatten().filter_map(|call| call.get_mut("function"))
}
