//! Turns a reply's tokens into text as they arrive. Text is held back for as long as it may turn out
//! to be part of a character, a stop string, a thinking tag or a tool call.

use anyhow::Result;
use serde_json::Value;

use crate::model::generate::{FinishReason, NewToken};
use crate::model::text::thinking::{CLOSINGS, OPENINGS};
use crate::model::text::tokenizer::Tokenizer;
use crate::model::text::tool_calls::{self, OPENING_TAGS, ToolCall};

/// Tokens that still end in half a character are given out once there are this many.
const MAX_PENDING_TOKENS: usize = 16;

/// How the text of a reply is to be understood.
#[derive(Clone)]
pub enum ReplyFormat {
    /// All of it is content.
    Plain,
    /// It may start with thinking, and if there are `tools` it may end in tool calls.
    Chat { starts_in_thinking: bool, tools: Vec<Value> },
}

/// What one token adds to a reply.
#[derive(Default)]
pub struct ReplyDelta {
    pub reasoning: String,
    pub content: String,
    /// The calls come whole, with the last token.
    pub tool_calls: Vec<ToolCall>,
    /// A stop string counts as the end of the text.
    pub finish: Option<FinishReason>,
}

pub struct ReplyStream {
    format: ReplyFormat,
    stop: Vec<String>,
    /// The token before `pending`.
    previous_token: Option<u32>,
    /// The tokens that are not in `text` yet.
    pending: Vec<u32>,
    text: String,
    /// The bytes of reasoning and of content that have been given out.
    sent: [usize; 2],
}

impl ReplyStream {
    /// A reply ends before the first of the `stop` strings after its thinking. None may be empty.
    pub fn new(prompt: &[u32], format: ReplyFormat, stop: Vec<String>) -> Self {
        let previous_token = prompt.last().copied();
        Self { format, stop, previous_token, pending: vec![], text: String::new(), sent: [0; 2] }
    }

    /// Takes the next token. It must not be called again after a delta that has a `finish`.
    pub fn push(&mut self, tokenizer: &Tokenizer, new: &NewToken) -> Result<ReplyDelta> {
        if new.finish != Some(FinishReason::EndOfText) {
            self.pending.push(new.token);
        }
        let piece = tokenizer.decode_after(self.previous_token.as_slice(), &self.pending)?;
        let is_partial =
            piece.ends_with(char::REPLACEMENT_CHARACTER) && self.pending.len() < MAX_PENDING_TOKENS;
        if is_partial && new.finish.is_none() {
            return Ok(ReplyDelta::default());
        }
        self.previous_token = std::mem::take(&mut self.pending).pop();
        Ok(self.push_text(&piece, new.finish))
    }

    fn push_text(&mut self, piece: &str, mut finish: Option<FinishReason>) -> ReplyDelta {
        self.text += piece;
        let (reasoning, mut content) = match self.format {
            ReplyFormat::Chat { starts_in_thinking, .. } => {
                split_thinking(&self.text, starts_in_thinking, finish.is_some())
            }
            ReplyFormat::Plain => ("", &*self.text),
        };
        if let Some(start) = self.stop.iter().filter_map(|stop| content.find(stop)).min() {
            content = &content[..start];
            finish = Some(FinishReason::EndOfText);
        }
        content = before_partial(content, &self.stop, finish.is_some());
        let mut tool_calls = vec![];
        if let ReplyFormat::Chat { tools, .. } = &self.format
            && !tools.is_empty()
        {
            (content, tool_calls) = split_tool_calls(content, tools, finish.is_some());
        }
        let [reasoning, content] = [(reasoning, 0), (content, 1)].map(|(part, index)| {
            let new = part.get(self.sent[index]..).unwrap_or_default();
            self.sent[index] += new.len();
            new.to_owned()
        });
        ReplyDelta { reasoning, content, tool_calls, finish }
    }
}

/// Returns `text` without an end that may grow into one of `tags`, unless the text `is_whole`.
fn before_partial<'a>(text: &'a str, tags: &[impl AsRef<str>], is_whole: bool) -> &'a str {
    let partial_length = |tag: &str| {
        let lengths = (1..tag.len().min(text.len() + 1)).rev();
        lengths
            .filter_map(|length| tag.get(..length))
            .find(|start| text.ends_with(start))
            .map(str::len)
    };
    let longest =
        tags.iter().filter(|_| !is_whole).filter_map(|tag| partial_length(tag.as_ref())).max();
    &text[..text.len() - longest.unwrap_or(0)]
}

/// Returns the thinking and the answer, as far as they are certain.
fn split_thinking(text: &str, starts_in_thinking: bool, is_whole: bool) -> (&str, &str) {
    let start = text.trim_start();
    if !is_whole && OPENINGS.iter().any(|tag| tag.starts_with(start)) {
        return ("", "");
    }
    let opened = OPENINGS.iter().find_map(|tag| start.strip_prefix(tag));
    let Some(thinking) = opened.or(starts_in_thinking.then_some(start)) else {
        return ("", text);
    };
    match CLOSINGS.iter().find_map(|tag| thinking.split_once(tag)) {
        Some((trace, answer)) => (trace.trim(), answer.trim_start()),
        None => (before_partial(thinking, &CLOSINGS, is_whole).trim(), ""),
    }
}

/// Returns the prose of an answer as far as it is certain, and its calls once it is whole. A call
/// that cannot be read stays in the prose.
fn split_tool_calls<'a>(
    answer: &'a str,
    tools: &[Value],
    is_whole: bool,
) -> (&'a str, Vec<ToolCall>) {
    let first_tag = OPENING_TAGS.iter().filter_map(|tag| answer.find(tag)).min();
    let prose = match first_tag {
        _ if answer.trim_start().starts_with(['{', '[']) => "",
        Some(start) => &answer[..start],
        None => before_partial(answer, &OPENING_TAGS, is_whole),
    };
    let calls =
        if is_whole { tool_calls::from_text(answer, tools).unwrap_or_default() } else { vec![] };
    (if is_whole && calls.is_empty() { answer } else { prose.trim_end() }, calls)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the reasoning, the content and the names of the calls, which must be the same whether
    /// the text comes whole or a character at a time.
    fn read(text: &str, starts_in_thinking: bool) -> [String; 3] {
        let read_pieces = |pieces: Vec<String>| {
            let format = ReplyFormat::Chat { starts_in_thinking, tools: vec![Value::Null] };
            let mut stream = ReplyStream::new(&[], format, vec!["éND".to_owned()]);
            let mut parts: [String; 3] = Default::default();
            for (index, piece) in pieces.iter().enumerate() {
                let delta = stream
                    .push_text(piece, (index + 1 == pieces.len()).then_some(FinishReason::Length));
                parts[0] += &delta.reasoning;
                parts[1] += &delta.content;
                parts[2].extend(delta.tool_calls.into_iter().map(|call| call.name));
                if delta.finish.is_some() {
                    break;
                }
            }
            parts
        };
        let whole = read_pieces(vec![text.to_owned()]);
        assert_eq!(read_pieces(text.chars().map(String::from).collect()), whole, "{text}");
        whole
    }

    #[test]
    fn a_streamed_reply_is_split_as_a_whole_one_is() {
        let call = r#"{"name": "f", "arguments": {}}"#;
        assert_eq!(read("a éN b éND c", false), ["", "a éN b ", ""]);
        assert_eq!(
            read("\n<think>\nif a < b\n</think>\n\nyes <t", false),
            ["if a < b", "yes <t", ""]
        );
        assert_eq!(read("éND</think>yes", true), ["éND", "yes", ""]);
        assert_eq!(read("<thin", false), ["", "<thin", ""]);
        assert_eq!(
            read(&format!("Wait.\n<tool_call>{call}</tool_call>"), false),
            ["", "Wait.", "f"]
        );
        let gemma = "<|channel>thought\nso\n<channel|>Wait.<|tool_call>call:f{}<tool_call|>";
        assert_eq!(read(gemma, false), ["so", "Wait.", "f"]);
        assert_eq!(read(call, false), ["", "", "f"]);
        assert_eq!(read("[1, 2]", false), ["", "[1, 2]", ""]);
        assert_eq!(read("Wait. <tool_call>{", false), ["", "Wait. <tool_call>{", ""]);
    }
}
