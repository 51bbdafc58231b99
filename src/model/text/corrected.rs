//! Recognises the rows and the tokenizers that the first release encoded differently. Results that
//! were made from any others are still right, and keep their cache keys.

use anyhow::Result;
use serde_json::Value;

use super::messages::{content, is_assistant};
use super::thinking::{self, THINK_CLOSE};
use super::tokenizer::{Tokenizer, dummy_chat};
use crate::table::{Row, cell};

const MESSAGE_COLUMNS: [&str; 6] =
    ["messages", "prompt", "text", "completion", "chosen", "rejected"];

/// Returns whether the row is a conversation with more to it than roles and text.
pub fn is_rich_chat(row: &Row) -> bool {
    let lists: Vec<&Vec<Value>> =
        MESSAGE_COLUMNS.iter().filter_map(|column| row.get(*column)?.as_array()).collect();
    let has_chat_columns =
        !cell::is_blank(row, "tools") || !cell::is_blank(row, "chat_template_kwargs");
    let is_rich = |messages: &&Vec<Value>| {
        // Whitespace at the start of an earlier reply merges with the header in the next prompt.
        let is_spaced_reply =
            |message| is_assistant(message) && content(message).starts_with(char::is_whitespace);
        has_chat_columns
            || !messages.iter().all(is_plain_message)
            || messages.iter().rev().skip(1).any(is_spaced_reply)
    };
    lists.iter().any(is_rich)
}

fn is_plain_message(message: &Value) -> bool {
    let is_plain_field = |(name, value): (&String, &Value)| match name.as_str() {
        "role" => ["system", "user", "assistant", "tool"].iter().any(|role| value == role),
        "content" | "name" => !(value.is_null() || value.is_array() || value.is_object()),
        _ => false,
    };
    message.as_object().is_none_or(|fields| fields.iter().all(is_plain_field))
}

impl Tokenizer {
    /// Returns whether even plain text or a plain conversation may be encoded differently.
    pub fn is_corrected(&self) -> Result<bool> {
        if self.has_dummy_prefix || self.is_special_token(THINK_CLOSE) {
            return Ok(true);
        }
        let chat = dummy_chat();
        let (Ok(template), Ok(turn)) = (self.chat_template(), self.render_turn(&chat, 1)) else {
            return Ok(false);
        };
        let prompt = self.encode_fragment(&turn.prompt)?;
        let reply = self.encode_fragment(&turn.reply)?;
        let num_eos_tokens =
            reply.iter().filter(|token| self.chat_eos_tokens.contains(token)).count();
        let whole = self.encode_fragment(&(turn.prompt + &turn.reply))?;
        Ok(num_eos_tokens > 1
            || !whole.starts_with(&prompt)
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
