//! Finds the text that a model must write for a turn of a conversation, after the generation prompt.
//!
//! Usually the conversation with the turn is the generation prompt with more text after it. But a
//! template may also rewrite earlier turns, as by dropping their thinking, or end the generation
//! prompt with a tag that a finished turn lacks. The reply is then found with a marker.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::messages;
use super::prompt::Chat;
use super::thinking::{self, THINK_CLOSE, THINK_OPEN};
use super::tokenizer::Tokenizer;

/// This goes through a template unchanged, and no text or tag starts like it.
pub const MARKER: &str = "QZXMARKERXZQ";

/// One turn of the assistant, as text.
pub struct RenderedTurn {
    /// What generation would give the model before the turn.
    pub prompt: String,
    /// What follows, including whatever the template closes the turn with.
    pub reply: String,
}

impl Tokenizer {
    /// Renders the assistant's message at index `turn`.
    pub(super) fn render_turn(&self, chat: &Chat, turn: usize) -> Result<RenderedTurn> {
        let prompt = self.render_chat(&chat.truncated(turn), true)?;
        let whole = self.render_chat(&chat.truncated(turn + 1), false)?;
        let reply = match whole.strip_prefix(&prompt) {
            Some(reply) => reply.to_owned(),
            None => match self.reply_after_previous_message(chat, turn, &prompt, &whole) {
                Some(reply) => reply,
                None => {
                    let written = self.reply_from_content(chat, turn, &whole)?;
                    self.match_thinking(&prompt, written, &chat.messages[turn])
                }
            },
        };
        Ok(RenderedTurn { prompt, reply })
    }

    /// Finds the reply if the two renderings agree from the end of the previous message on.
    fn reply_after_previous_message(
        &self,
        chat: &Chat,
        turn: usize,
        prompt: &str,
        whole: &str,
    ) -> Option<String> {
        let mut marked = chat.truncated(turn + 1);
        append_marker(&mut marked.messages[turn.checked_sub(1)?], MARKER);
        let marked_prompt = self.render_chat(&marked.truncated(turn), true).ok()?;
        let marked_whole = self.render_chat(&marked, false).ok()?;
        let header = marked_prompt.rsplit_once(MARKER)?.1;
        let reply = marked_whole.rsplit_once(MARKER)?.1.strip_prefix(header)?;
        (prompt.ends_with(header) && whole.ends_with(reply)).then(|| reply.to_owned())
    }

    /// Returns the end of `whole`, from where it first depends on what the turn says.
    fn reply_from_content<'a>(&self, chat: &Chat, turn: usize, whole: &'a str) -> Result<&'a str> {
        let mut probe = chat.truncated(turn);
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
        Ok(&whole[start..])
    }

    /// Makes a reply follow a `prompt` that has opened the thinking, or has already closed it.
    fn match_thinking(&self, prompt: &str, written: &str, message: &Value) -> String {
        let answer =
            written.rsplit_once(THINK_CLOSE).map_or(written, |(_, answer)| answer.trim_start());
        if prompt.trim_end().ends_with(THINK_CLOSE) {
            return answer.to_owned();
        }
        if !prompt.trim_end().ends_with(THINK_OPEN) {
            return written.to_owned();
        }
        let trace = self.escape_text(trace_of(message).to_owned());
        if prompt.ends_with('\n') {
            format!("{trace}\n{THINK_CLOSE}\n\n{answer}")
        } else {
            format!("{trace}{THINK_CLOSE}{answer}")
        }
    }
}

/// Returns a message's thinking, from its own field or from the start of its content.
pub fn trace_of(message: &Value) -> &str {
    let content = messages::content(message);
    let inline = if content.contains(THINK_CLOSE) { thinking::split(content, false).0 } else { "" };
    messages::reasoning(message).map_or(inline, str::trim)
}

pub fn append_marker(message: &mut Value, marker: &str) {
    message["content"] = format!("{}{marker}", messages::content(message)).into();
}
