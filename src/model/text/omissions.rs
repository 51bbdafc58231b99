//! Finds the parts of a row that do not reach the model as the user would expect.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;

use super::chat_template::MARKER;
use super::messages::{REASONING_FIELDS, content, is_assistant, is_trained};
use super::prompt::{Chat, Prompt, TrainingExample};
use super::replies::{append_marker, trace_of};
use super::tokenizer::Tokenizer;
use crate::model::pack::TokenSequence;
use crate::table::{Row, cell};
use crate::text::shorten;

const USE_ANOTHER_TEMPLATE: &str = "set one that does with `chat_template` in `model.load`";
/// The fields of a message that are read here, or that only identify something.
const KNOWN_FIELDS: [&str; 7] =
    ["role", "content", "name", "weight", "tool_calls", "tool_call_id", "id"];
/// Columns that are meant for the template and do not reach it, each with where it belongs.
const MISPLACED_COLUMNS: [(&str, &str); 2] =
    [("functions", "tools"), ("enable_thinking", "chat_template_kwargs")];

/// Something about a row that the user should be told. It is shown after "in 3 rows, ".
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    Tools,
    ToolCalls,
    TextBesideCalls,
    /// The messages of this role are left out.
    Role(String),
    Thinking,
    ThinkingOff,
    /// The template never reads this argument, or this field of a message.
    Unread(String),
    EndOfTurn,
    Greeting,
    /// This column goes only to a chat template, and the row's prompt is plain text.
    ChatColumn(&'static str),
    Misplaced {
        column: &'static str,
        belongs_in: &'static str,
    },
    /// This column has text that is in none of what the model reads.
    UnusedColumn(&'static str),
    /// The prompt ends with the space that belongs to the completion's first token.
    SpaceBeforeWord,
}

pub type Omissions = BTreeSet<Omission>;

impl fmt::Display for Omission {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let mut not_written = |what: &str| {
            write!(out, "the model's chat template does not write {what}; {USE_ANOTHER_TEMPLATE}")
        };
        match self {
            Self::Tools => not_written("`tools`"),
            Self::ToolCalls => not_written("`tool_calls`, so no reply with a call is trained on"),
            Self::TextBesideCalls => not_written("the text of a message that has `tool_calls`"),
            Self::Role(role) => not_written(&format!("messages with the role `{role}`")),
            Self::Thinking => not_written("a reply's thinking"),
            Self::ThinkingOff => {
                write!(out, "a reply's thinking is not trained on, as thinking is turned off")
            }
            Self::Unread(name) => {
                write!(out, "`{name}` has no effect, because the chat template never reads it")
            }
            Self::EndOfTurn => write!(
                out,
                "stopping is not taught, because the chat template ends a reply with none of this \
                 model's special tokens; the template may be another model's"
            ),
            Self::Greeting => write!(
                out,
                "the first message is the assistant's, and is not trained on, as no prompt precedes it"
            ),
            Self::Misplaced { column, belongs_in } => {
                write!(out, "the column `{column}` has no effect; move it into `{belongs_in}`")
            }
            Self::ChatColumn(column) => write!(
                out,
                "`{column}` has no effect, because the prompt is plain text; give it as `messages`"
            ),
            Self::UnusedColumn(column) => write!(
                out,
                "the model does not read `{column}`; use `data.map` to put it in the prompt or in `messages`, or to drop it"
            ),
            Self::SpaceBeforeWord => write!(
                out,
                "the prompt ends in a space, which splits it from the word after it and gives \
                 unusual tokens; move the space to the start of the completion"
            ),
        }
    }
}

impl Tokenizer {
    /// Returns what the model does not see of `prompt`, which was read from `row`.
    pub fn prompt_omissions(&self, row: &Row, prompt: &Prompt) -> Result<Omissions> {
        let (mut omissions, texts) = match prompt {
            Prompt::Plain(text) => (unused_chat_columns(row), vec![text.as_str()]),
            Prompt::Chat(chat) => {
                (self.chat_omissions(row, chat)?, chat.messages.iter().map(content).collect())
            }
        };
        omissions.extend(unused_columns(row, &["system"], &texts));
        Ok(omissions)
    }

    /// Encodes as `encode_example` does, and adds to `omissions` what is not learned of the example,
    /// which was read from `row`.
    pub fn encode_and_check(
        &self,
        row: &Row,
        example: &TrainingExample,
        omissions: &mut Omissions,
    ) -> Result<Vec<TokenSequence>> {
        let (chat, num_prompt_messages) = match example {
            TrainingExample::Chat { chat, num_prompt_messages } => (chat, *num_prompt_messages),
            TrainingExample::Plain { prompt, completion } => {
                omissions.extend(unused_chat_columns(row));
                omissions.extend(unused_columns(
                    row,
                    &["system", "prompt", "messages"],
                    &[prompt, completion],
                ));
                if self.splits_space_from_word(prompt, completion)? {
                    omissions.insert(Omission::SpaceBeforeWord);
                }
                return self.encode_example(example);
            }
        };
        let texts: Vec<&str> = chat.messages.iter().map(content).collect();
        omissions.extend(unused_columns(row, &["system", "prompt"], &texts));
        let turns = self.render_trained_turns(chat, num_prompt_messages)?;
        let last_reply = chat.messages.iter().rposition(is_trained).unwrap_or_default();
        omissions.extend(
            self.chat_omissions(row, &chat.truncated((last_reply + 1).min(chat.messages.len())))?,
        );
        if num_prompt_messages == 0 && chat.messages.first().is_some_and(is_trained) {
            omissions.insert(Omission::Greeting);
        }
        for (index, turn) in &turns {
            if !turn.writes(trace_of(&chat.messages[*index])) {
                omissions.insert(if turn.has_thinking_off() {
                    Omission::ThinkingOff
                } else {
                    Omission::Thinking
                });
            }
        }
        let sequences = self.encode_turns(&turns)?;
        let last_target =
            sequences.last().and_then(|last| Some(last.tokens[*last.targets.last()?]));
        if last_target.is_some_and(|token| !self.chat_eos_tokens.contains(&token)) {
            omissions.insert(Omission::EndOfTurn);
        }
        Ok(sequences)
    }

    fn chat_omissions(&self, row: &Row, chat: &Chat) -> Result<Omissions> {
        let template = self.chat_template()?;
        let fields =
            chat.messages.iter().filter_map(|message| message.as_object()).flat_map(Row::keys);
        let is_known =
            |name: &str| KNOWN_FIELDS.contains(&name) || REASONING_FIELDS.contains(&name);
        let names: BTreeSet<&String> =
            fields.filter(|name| !is_known(name)).chain(chat.template_kwargs.keys()).collect();
        let unread = names.into_iter().filter(|name| !template.mentions(name));
        let misplaced =
            MISPLACED_COLUMNS.into_iter().filter(|(column, _)| cell::is_given(row, column));
        Ok((unread.map(|name| Omission::Unread(shorten(name, 40))))
            .chain(misplaced.map(|(column, belongs_in)| Omission::Misplaced { column, belongs_in }))
            .chain(self.unwritten_parts(chat))
            .collect())
    }

    /// Finds what the template leaves out, by putting a marker in each part and looking for it in
    /// the text.
    fn unwritten_parts(&self, chat: &Chat) -> Vec<Omission> {
        let mut marks = vec![];
        let mut marker_for = |omission| {
            let marker = format!("{MARKER}{}x", marks.len());
            marks.push((marker.clone(), omission));
            marker
        };
        let mut marked = chat.clone();
        for message in &mut marked.messages {
            if let Some(name) = message.pointer_mut("/tool_calls/0/function/name") {
                *name = marker_for(Omission::ToolCalls).into();
                if !content(message).trim().is_empty() {
                    append_marker(message, &marker_for(Omission::TextBesideCalls));
                }
            } else if !is_assistant(message) {
                let role = shorten(&cell::display(&message["role"]), 40);
                append_marker(message, &marker_for(Omission::Role(role)));
            }
        }
        if let Some(tool) = marked.tools.first_mut() {
            let function = if tool["function"].is_object() { &mut tool["function"] } else { tool };
            function["name"] = marker_for(Omission::Tools).into();
        }
        // Some templates write the system prompt only before a reply, so both texts are searched.
        let has_reply = marked.messages.last().is_some_and(is_assistant);
        let prompt = marked.truncated(marked.messages.len() - usize::from(has_reply));
        for (chat, add_generation_prompt) in [(&prompt, true), (&marked, false)] {
            // A template that checks the text or the names may refuse the markers, and so reads them.
            if !marks.is_empty() {
                let text = self.render_chat(chat, add_generation_prompt);
                marks.retain(|(marker, _)| text.as_ref().is_ok_and(|text| !text.contains(marker)));
            }
        }
        marks.into_iter().map(|(_, omission)| omission).collect()
    }

    /// Returns whether `prompt` ends in a space that would have been part of the next token.
    fn splits_space_from_word(&self, prompt: &str, completion: &str) -> Result<bool> {
        let word = completion.split(char::is_whitespace).next().unwrap_or_default();
        if !prompt.ends_with(' ') || word.is_empty() {
            return Ok(false);
        }
        let together = self.encode_without_prefix(&format!(" {word}"))?;
        Ok(!together.starts_with(&self.encode_without_prefix(" ")?))
    }
}

fn unused_chat_columns(row: &Row) -> Omissions {
    let given =
        ["tools", "chat_template_kwargs"].into_iter().filter(|column| cell::is_given(row, column));
    given.map(Omission::ChatColumn).collect()
}

/// Finds those of `columns` whose text, or whose first message, is in none of the `texts` that are used.
fn unused_columns(row: &Row, columns: &[&'static str], texts: &[&str]) -> Omissions {
    let is_unused = |column: &&str| {
        let text =
            row.get(*column).map(|value| value.as_str().unwrap_or(content(&value[0])).trim());
        text.is_some_and(|text| !texts.iter().any(|used| used.contains(text)))
    };
    columns.iter().copied().filter(is_unused).map(Omission::UnusedColumn).collect()
}
