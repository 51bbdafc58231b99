//! Recognises the rows and the tokenizers that the first release encoded differently. Results that
//! were made from any others are still right, and keep their cache keys.

use anyhow::Result;
use serde_json::Value;

use super::messages::{REASONING_FIELDS, content, is_assistant};
use super::thinking::{self, THINK_CLOSE};
use super::tokenizer::{Tokenizer, dummy_chat};
use super::tool_calls::{CALL_OPEN, GRANITE_OPEN, LLAMA_OPEN, MISTRAL_OPEN};
use crate::table::{Row, cell};

const REPLY_COLUMNS: [&str; 3] = ["completion", "chosen", "rejected"];
const PROMPT_COLUMNS: [&str; 3] = ["messages", "prompt", "text"];

/// Returns whether the row is a conversation with more to it than roles and text.
pub fn is_rich_chat(row: &Row) -> bool {
    let values =
        |columns: [&'static str; 3]| columns.into_iter().filter_map(|column| row.get(column));
    let lists: Vec<&Vec<Value>> =
        values(PROMPT_COLUMNS).chain(values(REPLY_COLUMNS)).filter_map(Value::as_array).collect();
    let is_rich = |messages: &&Vec<Value>| {
        // Whitespace at the start of an earlier reply merges with the header in the next prompt.
        let is_spaced_reply =
            |message| is_assistant(message) && content(message).starts_with(char::is_whitespace);
        !messages.iter().all(is_plain_message) || messages.iter().rev().skip(1).any(is_spaced_reply)
    };
    !lists.is_empty()
        && (cell::is_given(row, "tools")
            || cell::is_given(row, "chat_template_kwargs")
            || lists.iter().any(is_rich)
            || row.get("messages").is_some_and(|messages| is_assistant(&messages[0]))
            || values(REPLY_COLUMNS).filter_map(Value::as_str).any(has_call_tag))
}

fn is_plain_message(message: &Value) -> bool {
    let is_plain_field = |(name, value): (&String, &Value)| match name.as_str() {
        "role" => ["system", "user", "assistant", "tool"].iter().any(|role| value == role),
        "content" => {
            !(value.is_null()
                || value.is_array()
                || value.is_object()
                || has_call_tag(content(message)))
        }
        "tool_calls" | "function_call" | "weight" => false,
        other => !value.is_null() && !REASONING_FIELDS.contains(&other),
    };
    message.as_object().is_none_or(|fields| fields.iter().all(is_plain_field))
}

fn has_call_tag(text: &str) -> bool {
    [CALL_OPEN, LLAMA_OPEN, MISTRAL_OPEN, GRANITE_OPEN].iter().any(|tag| text.contains(tag))
}

impl Tokenizer {
    /// Returns whether even plain text or a plain conversation may be encoded differently.
    pub fn is_corrected(&self) -> Result<bool> {
        if self.has_dummy_prefix || self.is_special_token(THINK_CLOSE) {
            return Ok(true);
        }
        let mut chat = dummy_chat();
        chat.messages.extend(dummy_chat().messages);
        let (Ok(template), Ok(first)) = (self.chat_template(), self.render_turn(&chat, 1)) else {
            return Ok(false);
        };
        let reply = self.encode_fragment(&first.reply)?;
        let num_eos_tokens =
            reply.iter().filter(|token| self.chat_eos_tokens.contains(token)).count();

        // The first release encoded a second prompt in three pieces.
        let second_prompt = self.render_chat(&chat.truncated(3), true).unwrap_or_default();
        let mut has_spanning_token = false;
        if let Some(rest) =
            second_prompt.strip_prefix(&[first.prompt.as_str(), &first.reply].concat())
        {
            let pieces = [self.encode_fragment(&first.prompt)?, reply, self.encode_fragment(rest)?];
            has_spanning_token = pieces.concat() != self.encode_fragment(&second_prompt)?;
        }
        Ok(num_eos_tokens > 1
            || has_spanning_token
            || self.changes_inline_thinking()
            || template.depends_on_other_variables(&chat.truncated(1)))
    }

    /// Returns whether a reply that starts with thinking is trained otherwise than it is rendered.
    fn changes_inline_thinking(&self) -> bool {
        let mut chat = dummy_chat();
        chat.messages[1]["content"] = thinking::join("trace", "answer").into();
        match (self.render_chat(&chat, false), self.render_turn(&chat, 1)) {
            (Ok(whole), Ok(turn)) => {
                whole.strip_prefix(&turn.prompt).is_some_and(|reply| reply != turn.reply)
            }
            _ => false,
        }
    }
}
