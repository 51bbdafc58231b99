//! Finds the parts of a row that do not reach the model as the user would expect.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::Result;

use super::chat_template::{MARKER, TOKEN_BREAK};
use super::messages::is_assistant;
use super::prompt::{Chat, Prompt, TrainingExample};
use super::replies::{RenderedTurn, append_marker, trace_of};
use super::tokenizer::Tokenizer;
use crate::model::pack::TokenSequence;
use crate::table::{Row, cell};
use crate::text::shorten;

const USE_ANOTHER_TEMPLATE: &str = "set one that does with `chat_template` in `model.load`";

/// Something about a row that the user should be told. It is shown after "in 3 rows, ".
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Omission {
    Tools,
    ToolCalls,
    /// The messages of this role are left out.
    Role(String),
    Thinking,
    /// The template never reads this argument.
    TemplateArgument(String),
    EndOfTurn,
    /// This column goes only to a chat template, and the row's prompt is plain text.
    ChatColumn(&'static str),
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
            Self::ToolCalls => not_written("`tool_calls`"),
            Self::Role(role) => not_written(&format!("messages with the role `{role}`")),
            Self::EndOfTurn => not_written("a token that ends a reply, so stopping is not taught"),
            Self::Thinking => write!(
                out,
                "a reply's thinking is not trained on, because the chat template leaves it out or \
                 has thinking turned off"
            ),
            Self::TemplateArgument(name) => {
                write!(out, "`{name}` has no effect, because the chat template never reads it")
            }
            Self::ChatColumn(column) => write!(
                out,
                "`{column}` has no effect, because the prompt is plain text; give it as `messages`"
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
        match prompt {
            Prompt::Plain(_) => Ok(unused_chat_columns(row)),
            Prompt::Chat(chat) => self.chat_omissions(chat, true),
        }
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
                if self.splits_space_from_word(prompt, completion)? {
                    omissions.insert(Omission::SpaceBeforeWord);
                }
                return self.encode_example(example);
            }
        };
        let turns = self.render_trained_turns(chat, num_prompt_messages)?;
        if let Some((last_turn, _)) = turns.last() {
            omissions.extend(self.chat_omissions(&chat.truncated(last_turn + 1), false)?);
        }
        let lacks_thinking = |(index, turn): &(usize, RenderedTurn)| {
            !turn.reply.replace(TOKEN_BREAK, "").contains(trace_of(&chat.messages[*index]))
        };
        if turns.iter().any(lacks_thinking) {
            omissions.insert(Omission::Thinking);
        }
        let sequences = self.encode_turns(&turns)?;
        let last_target =
            sequences.last().and_then(|last| Some(last.tokens[*last.targets.last()?]));
        if last_target.is_some_and(|token| !self.chat_eos_tokens.contains(&token)) {
            omissions.insert(Omission::EndOfTurn);
        }
        Ok(sequences)
    }

    /// Finds what the template leaves out, by changing each part and looking for a change in the text.
    fn chat_omissions(&self, chat: &Chat, add_generation_prompt: bool) -> Result<Omissions> {
        let template = self.chat_template()?;
        let unread = chat.template_kwargs.keys().filter(|name| !template.mentions(name));
        let mut omissions: Omissions =
            unread.map(|name| Omission::TemplateArgument(shorten(name, 40))).collect();

        let marker_of = |part: &str| format!("{MARKER}{part}x");
        let mut marked = chat.clone();
        let mut marks = vec![];
        for (index, message) in marked.messages.iter_mut().enumerate() {
            let marker = marker_of(&index.to_string());
            if let Some(name) = message.pointer_mut("/tool_calls/0/function/name") {
                *name = marker.as_str().into();
                marks.push((marker, Omission::ToolCalls));
            } else if !is_assistant(message) {
                append_marker(message, &marker);
                marks.push((marker, Omission::Role(shorten(&cell::display(&message["role"]), 40))));
            }
        }
        if let Some(tool) = marked.tools.first_mut() {
            let function = if tool["function"].is_object() { &mut tool["function"] } else { tool };
            function["name"] = marker_of("tool").into();
            marks.push((marker_of("tool"), Omission::Tools));
        }
        // A template that checks the text or the names may refuse the marks, and so reads them.
        if let Ok(text) = self.render_chat(&marked, add_generation_prompt) {
            let missing = marks.into_iter().filter(|(marker, _)| !text.contains(marker));
            omissions.extend(missing.map(|(_, omission)| omission));
        }
        Ok(omissions)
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
    let is_given = |column: &&str| {
        !cell::is_blank(row, column) && !["[]", "{}"].contains(&&*cell::display(&row[*column]))
    };
    ["tools", "chat_template_kwargs"]
        .into_iter()
        .filter(is_given)
        .map(Omission::ChatColumn)
        .collect()
}
