//! Encodes text for training and scoring, and marks which of its tokens are targets: the loss mask.
//!
//! Target text is encoded separately from the text before it. No token can then span the
//! boundary, so training sees exactly the prompt tokens that generation sees.

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::prompt::{Prompt, TrainingExample};
use super::rows::example_from_prompt;
use super::tokenizer::Tokenizer;
use crate::model::pack::TokenSequence;

/// These are the values of the `are_targets` argument of `TokenSequence::push`.
const TARGETS: bool = true;
const CONTEXT: bool = false;

impl Tokenizer {
    /// Encodes a training example, with the tokens that the loss covers as its targets.
    pub fn encode_example(&self, example: &TrainingExample) -> Result<TokenSequence> {
        match example {
            TrainingExample::Plain { prompt, completion } => {
                let mut sequence = TokenSequence::default();
                sequence.push(&self.encode_start(prompt)?, CONTEXT);
                sequence.push(&self.encode_fragment(completion)?, TARGETS);
                self.push_eos_target(&mut sequence);
                Ok(sequence)
            }
            TrainingExample::Chat { messages, num_prompt_messages } => {
                self.encode_conversation(messages, *num_prompt_messages)
            }
        }
    }

    /// Returns the tokens that training teaches for `completion` after `prompt`. They end with an EOS
    /// token, even if the chat template closes a turn without one.
    pub fn encode_completion(&self, prompt: &Prompt, completion: &str) -> Result<Vec<u32>> {
        let sequence = self.encode_example(&example_from_prompt(prompt.clone(), completion))?;
        let mut tokens: Vec<u32> =
            sequence.targets.iter().map(|&position| sequence.tokens[position]).collect();
        if tokens.last().is_none_or(|last| !self.eos_tokens(prompt).contains(last)) {
            tokens.push(self.plain_eos_tokens[0]);
        }
        Ok(tokens)
    }

    /// Decodes each run of targets in `sequence`, without its EOS token.
    pub fn decode_targets(&self, sequence: &TokenSequence) -> Result<Vec<String>> {
        let decode_run = |positions: &[usize]| {
            let mut tokens = sequence.tokens[positions[0]..][..positions.len()].to_vec();
            tokens.pop_if(|last| self.chat_eos_tokens.contains(last));
            self.decode(&tokens)
        };
        sequence.targets.chunk_by(|a, b| a + 1 == *b).map(decode_run).collect()
    }

    /// Encodes a prompt followed by `text`, whose tokens are the targets. No EOS token is added.
    pub fn encode_continuation(&self, prompt: &Prompt, text: &str) -> Result<TokenSequence> {
        let mut sequence = TokenSequence::default();
        sequence.push(&self.encode_prompt(prompt)?, CONTEXT);
        sequence.push(&self.encode_fragment(text)?, TARGETS);
        Ok(sequence)
    }

    /// Encodes a prompt and its completion for a reward model. The only target is an EOS token
    /// after them, so scoring the sequence gives the hidden state of their last token.
    pub fn encode_for_reward(
        &self,
        prompt: &Prompt,
        completion: &str,
        max_length: usize,
    ) -> Result<TokenSequence> {
        let mut tokens = self.encode_prompt(prompt)?;
        tokens.extend(self.encode_fragment(completion)?);
        ensure!(!tokens.is_empty(), "the prompt and the completion are both empty");
        let mut sequence = TokenSequence::default();
        // The answer comes last, so a text that is too long loses its start.
        sequence.push(&tokens[tokens.len().saturating_sub(max_length)..], CONTEXT);
        self.push_eos_target(&mut sequence);
        Ok(sequence)
    }

    /// Finds each assistant's turn by rendering the conversation with and without it.
    fn encode_conversation(
        &self,
        messages: &[Value],
        num_prompt_messages: usize,
    ) -> Result<TokenSequence> {
        let is_assistant = |message: &Value| message["role"] == "assistant";
        let mut sequence = TokenSequence::default();
        let mut encoded_text = String::new();
        for turn in num_prompt_messages..messages.len() {
            if !is_assistant(&messages[turn]) {
                continue;
            }
            let before_reply = self.render_chat(&messages[..turn], true)?;
            let after_reply = self.render_chat(&messages[..=turn], false)?;
            let context = self.encode_fragment(appended_text(&encoded_text, &before_reply)?)?;
            sequence.push(&context, CONTEXT);
            let reply = self.encode_fragment(appended_text(&before_reply, &after_reply)?)?;
            let is_last_reply = !messages[turn + 1..].iter().any(is_assistant);
            self.push_reply(&mut sequence, &reply, is_last_reply);
            encoded_text = after_reply;
        }
        Ok(sequence)
    }

    /// Appends an assistant's turn. `reply` includes whatever the template closes the turn with.
    fn push_reply(&self, sequence: &mut TokenSequence, reply: &[u32], is_last_reply: bool) {
        let Some(end) = reply.iter().rposition(|token| self.chat_eos_tokens.contains(token)) else {
            sequence.push(reply, TARGETS);
            return;
        };
        if self.plain_eos_tokens.contains(&reply[end]) {
            // Generation stops at the EOS token, so what the template adds after it is not learned.
            sequence.push(&reply[..=end], TARGETS);
            sequence.push(&reply[end + 1..], CONTEXT);
            return;
        }
        // The turn closes with a token that is not the model's own EOS. A base model such as
        // Qwen2.5 never learned that token, and an adapter cannot teach it, as it changes neither
        // the embeddings nor the LM head. The model is taught its own EOS instead, at which
        // generation also stops.
        sequence.push(&reply[..end], TARGETS);
        if is_last_reply {
            self.push_eos_target(sequence);
        } else {
            sequence.push(&reply[end..], CONTEXT);
        }
    }

    fn push_eos_target(&self, sequence: &mut TokenSequence) {
        sequence.push(&self.plain_eos_tokens[..1], TARGETS);
    }
}

/// Returns what a `later` rendering of a conversation adds to an `earlier` one.
fn appended_text<'a>(earlier: &str, later: &'a str) -> Result<&'a str> {
    later.strip_prefix(earlier).context(
        "the model's chat template rewrites earlier turns, so the assistant's tokens cannot be told apart; \
         give `prompt` and `completion` as text instead",
    )
}
