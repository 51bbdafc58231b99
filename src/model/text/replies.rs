//! Finds the text that a model must write for a turn of a conversation, after the generation prompt.
//!
//! Usually the conversation with the turn is the generation prompt with more text after it. But a
//! template may also rewrite earlier turns, as by dropping their thinking, or end the generation
//! prompt with a tag that a finished turn lacks. The reply is then found with a marker.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::chat_template::{MARKER, TOKEN_BREAK};
use super::messages::{self, REASONING_FIELDS};
use super::prompt::Chat;
use super::thinking::{self, THINK_CLOSE, THINK_OPEN};
use super::tokenizer::Tokenizer;

/// One turn of the assistant, as text.
pub struct RenderedTurn {
    /// What generation would give the model before the turn.
    pub prompt: String,
    /// What follows, including whatever the template closes the turn with.
    pub reply: String,
}

impl RenderedTurn {
    /// Returns whether the prompt has closed the thinking before the model can write any.
    pub fn has_thinking_off(&self) -> bool {
        thinking::CLOSINGS.iter().any(|tag| self.prompt.trim_end().ends_with(tag))
    }

    /// Returns whether `text` is part of the reply.
    pub fn writes(&self, text: &str) -> bool {
        self.reply.replace(TOKEN_BREAK, "").contains(text)
    }
}

impl Tokenizer {
    /// Renders the assistant's message at index `turn`.
    pub(super) fn render_turn(&self, chat: &Chat, turn: usize) -> Result<RenderedTurn> {
        let prompt = self.render_chat(&chat.truncated(turn), true)?;
        let mut chat = chat.truncated(turn + 1);
        if prompt.trim_end().ends_with(THINK_CLOSE) {
            // Thinking is turned off, so the model goes straight to its answer.
            remove_trace(&mut chat.messages[turn]);
        }
        let whole = self.render_chat(&chat, false)?;
        let continued = whole.strip_prefix(&prompt).map(str::to_owned);
        let reply =
            match continued.or_else(|| self.reply_after_previous_message(&chat, &prompt, &whole)) {
                Some(reply) => self.restore_inline_trace(reply, &chat.messages[turn]),
                None if prompt.trim_end().ends_with(THINK_OPEN) => {
                    self.reply_after_open_thinking(chat, &prompt)?
                }
                None => self.reply_from_content(&chat)?,
            };
        Ok(RenderedTurn { prompt, reply })
    }

    /// Finds the last reply of `chat` if its `whole` text and its `prompt` agree from the end of the
    /// previous message on.
    fn reply_after_previous_message(
        &self,
        chat: &Chat,
        prompt: &str,
        whole: &str,
    ) -> Option<String> {
        let turn = chat.messages.len() - 1;
        let mut marked = chat.clone();
        append_marker(&mut marked.messages[turn.checked_sub(1)?], MARKER);
        let marked_prompt = self.render_chat(&marked.truncated(turn), true).ok()?;
        let marked_whole = self.render_chat(&marked, false).ok()?;
        let header = marked_prompt.rsplit_once(MARKER)?.1;
        let reply = marked_whole.rsplit_once(MARKER)?.1.strip_prefix(header)?;
        (prompt.ends_with(header) && whole.ends_with(reply)).then(|| reply.to_owned())
    }

    /// Returns the text of `chat` from where it first depends on what the last reply says.
    fn reply_from_content(&self, chat: &Chat) -> Result<String> {
        let whole = self.render_chat(chat, false)?;
        let mut probe = chat.truncated(chat.messages.len() - 1);
        probe.messages.push(json!({"role": "assistant", "content": MARKER}));
        let probed = self.render_chat(&probe, false)?;
        let (before_content, _) = probed.rsplit_once(MARKER).context(
            "the model's chat template leaves out the assistant's text; set another with \
             `chat_template` in `model.load`",
        )?;
        let shared = whole.chars().zip(before_content.chars()).take_while(|(a, b)| a == b);
        let mut start: usize = shared.map(|(character, _)| character.len_utf8()).sum();
        // Two tags may begin alike, and the reply starts with a whole one.
        if start < before_content.len()
            && let Some(tag) = whole[..start].rfind('<')
            && !whole[tag..start].contains(['>', ' ', '\n'])
        {
            start = tag;
        }
        Ok(whole[start..].to_owned())
    }

    /// Writes the last reply of `chat` after a `prompt` that has opened the thinking: its trace, if
    /// it has one, then the closing tag, and then its answer.
    fn reply_after_open_thinking(&self, mut chat: Chat, prompt: &str) -> Result<String> {
        let trace = chat.messages.last_mut().map(remove_trace).unwrap_or_default();
        let trace = self.escape_reply(&trace);
        let answer = self.reply_from_content(&chat)?;
        let (before_tag, after_tag) =
            if prompt.ends_with('\n') { ("\n", "\n\n") } else { ("", "") };
        Ok(format!("{trace}{before_tag}{THINK_CLOSE}{after_tag}{}", answer.trim_start()))
    }

    /// Puts back the thinking at the start of a message's content, if the template cut it off. Such
    /// a template does that for the sake of later turns, and the model still has to write it.
    fn restore_inline_trace(&self, reply: String, message: &Value) -> String {
        let content = messages::content(message);
        let Some(tag) = thinking::closing_tag(content) else { return reply };
        match content.rsplit_once(tag) {
            Some((thinking, answer))
                if !reply.contains(tag)
                    && reply.trim_start().starts_with(&self.escape_reply(answer.trim())) =>
            {
                format!("{}{tag}{reply}", self.escape_reply(thinking))
            }
            _ => reply,
        }
    }
}

/// Returns a message's thinking, from its own field or from the start of its content.
pub fn trace_of(message: &Value) -> &str {
    let content = messages::content(message);
    let inline = thinking::closing_tag(content).map_or("", |_| thinking::split(content, false).0);
    messages::reasoning(message).map_or(inline, str::trim)
}

/// Removes a message's thinking, and returns it.
fn remove_trace(message: &mut Value) -> String {
    let trace = trace_of(message).to_owned();
    let content = messages::content(message);
    if thinking::closing_tag(content).is_some() {
        message["content"] = thinking::split(content, false).1.into();
    }
    if let Some(fields) = message.as_object_mut() {
        fields.retain(|name, _| !REASONING_FIELDS.contains(&name.as_str()));
    }
    trace
}

pub fn append_marker(message: &mut Value, marker: &str) {
    message["content"] = format!("{}{marker}", messages::content(message)).into();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinking_at_the_start_of_a_reply_is_found_with_either_familys_tags() {
        for content in ["<think>\nHm.\n</think>\n\nYes", "<|channel>thought\nHm.\n<channel|>Yes"] {
            let mut message = json!({"role": "assistant", "content": content});
            assert_eq!(remove_trace(&mut message), "Hm.");
            assert_eq!(message["content"], "Yes");
        }
    }
}
