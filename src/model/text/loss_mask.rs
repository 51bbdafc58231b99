//! Encodes text for training and scoring, and marks which of its tokens are targets: the loss mask.
//!
//! Target text is encoded separately from the text before it. No token can then span the
//! boundary, so training sees exactly the prompt tokens that generation sees.

use anyhow::{Context, Result, ensure};

use super::messages::is_trained;
use super::prompt::{Chat, Prompt, TrainingExample};
use super::replies::RenderedTurn;
use super::rows::example_from_prompt;
use super::tokenizer::Tokenizer;
use crate::model::pack::TokenSequence;

/// These are the values of the `are_targets` argument of `TokenSequence::push`.
const TARGETS: bool = true;
const CONTEXT: bool = false;

/// The start of a text, up to and including a special token. No token spans the start of one, so
/// what comes before it is encoded in the same way whatever follows.
#[derive(Default)]
struct EncodedStart<'a> {
    text: &'a str,
    last_special_offset: usize,
    /// The tokens before that special token.
    tokens: Vec<u32>,
}

impl Tokenizer {
    /// Encodes a training example, with the tokens that the loss covers as its targets.
    ///
    /// That is one sequence, unless the template rewrites earlier turns. Each reply is a target in
    /// exactly one of them. There is none if the example has no reply.
    pub fn encode_example(&self, example: &TrainingExample) -> Result<Vec<TokenSequence>> {
        match example {
            TrainingExample::Plain { prompt, completion } => {
                let mut sequence = self.encode_pair(self.encode_start(prompt)?, completion)?;
                self.push_eos_target(&mut sequence);
                Ok(vec![sequence])
            }
            TrainingExample::Chat { chat, num_prompt_messages } => {
                self.encode_turns(&self.render_trained_turns(chat, *num_prompt_messages)?)
            }
        }
    }

    /// Encodes `completion` as the reply to `prompt`, as training does.
    pub fn encode_reply(&self, prompt: &Prompt, completion: &str) -> Result<TokenSequence> {
        let mut sequences =
            self.encode_example(&example_from_prompt(prompt.clone(), completion))?;
        sequences.pop().context("the conversation has no message before the reply")
    }

    /// Returns the tokens that training teaches for `completion` after `prompt`. They end with an EOS
    /// token, even if the chat template closes a turn without one.
    pub fn encode_completion(&self, prompt: &Prompt, completion: &str) -> Result<Vec<u32>> {
        let sequence = self.encode_reply(prompt, completion)?;
        let mut tokens: Vec<u32> =
            sequence.targets.iter().map(|&position| sequence.tokens[position]).collect();
        if tokens.last().is_none_or(|last| !self.eos_tokens(prompt).contains(last)) {
            tokens.push(self.plain_eos_tokens[0]);
        }
        Ok(tokens)
    }

    /// Decodes each run of targets in `sequence`, without its EOS token.
    pub fn decode_targets(&self, sequence: &TokenSequence) -> Result<Vec<String>> {
        let decode_run = |run: std::ops::Range<usize>| {
            let mut tokens = sequence.tokens[run.clone()].to_vec();
            tokens.pop_if(|last| self.chat_eos_tokens.contains(last));
            self.decode_after(&sequence.tokens[..run.start], &tokens)
        };
        sequence.target_runs().map(decode_run).collect()
    }

    /// Encodes a prompt followed by `text`, whose tokens are the targets. No EOS token is added.
    pub fn encode_continuation(&self, prompt: &Prompt, text: &str) -> Result<TokenSequence> {
        self.encode_pair(self.encode_prompt(prompt)?, text)
    }

    /// Encodes a prompt and its completion for a reward model. The only target is an EOS token
    /// after them, so scoring the sequence gives the hidden state of their last token.
    pub fn encode_for_reward(
        &self,
        prompt: &Prompt,
        completion: &str,
        max_length: usize,
    ) -> Result<TokenSequence> {
        let tokens = self.encode_continuation(prompt, completion)?.tokens;
        ensure!(!tokens.is_empty(), "the prompt and the completion are both empty");
        let mut sequence = TokenSequence::default();
        // The answer comes last, so a text that is too long loses its start.
        sequence.push(&tokens[tokens.len().saturating_sub(max_length)..], CONTEXT);
        self.push_eos_target(&mut sequence);
        Ok(sequence)
    }

    fn encode_pair(&self, context: Vec<u32>, text: &str) -> Result<TokenSequence> {
        let targets = self.encode_after(&context, text)?;
        let mut sequence = TokenSequence { tokens: context, ..TokenSequence::default() };
        sequence.push(&targets, TARGETS);
        Ok(sequence)
    }

    /// Renders each turn that the loss covers, and returns it with the index of its message.
    pub(super) fn render_trained_turns(
        &self,
        chat: &Chat,
        num_prompt_messages: usize,
    ) -> Result<Vec<(usize, RenderedTurn)>> {
        let mut turns = vec![];
        // A greeting that comes before any other message has no prompt to follow.
        for (index, message) in chat.messages.iter().enumerate().skip(num_prompt_messages.max(1)) {
            if !is_trained(message) {
                continue;
            }
            let turn = self.render_turn(chat, index)?;
            // A reply without the calls that it makes would teach the model not to make them.
            if message["tool_calls"][0]["function"]["name"]
                .as_str()
                .is_none_or(|name| turn.writes(name))
            {
                turns.push((index, turn));
            }
        }
        Ok(turns)
    }

    /// Puts each reply after its prompt. It shares a sequence with the replies before it if that
    /// prompt holds them unchanged.
    pub(super) fn encode_turns(
        &self,
        turns: &[(usize, RenderedTurn)],
    ) -> Result<Vec<TokenSequence>> {
        let mut sequences: Vec<TokenSequence> = vec![];
        let mut known_start = EncodedStart::default();
        for (position, (_, turn)) in turns.iter().enumerate() {
            let prompt = self.encode_reusing(&mut known_start, &turn.prompt)?;
            let reply = self.encode_after(&prompt, &turn.reply)?;
            let earlier = sequences.pop_if(|earlier| {
                let trained_length = earlier.targets.last().map_or(0, |last| last + 1);
                prompt.starts_with(&earlier.tokens[..trained_length])
            });
            let mut sequence = TokenSequence {
                tokens: prompt,
                targets: earlier.map(|earlier| earlier.targets).unwrap_or_default(),
                continues_example: !sequences.is_empty(),
            };
            self.push_reply(&mut sequence, &reply, position + 1 == turns.len());
            sequences.push(sequence);
        }
        Ok(sequences)
    }

    /// Encodes `text`, without encoding again a start that it shares with the text before. A long
    /// conversation would otherwise be encoded once for each of its replies.
    fn encode_reusing<'a>(&self, known: &mut EncodedStart<'a>, text: &'a str) -> Result<Vec<u32>> {
        if !text.starts_with(known.text) {
            *known = EncodedStart::default();
        }
        let rest = self.encode_fragment(&text[known.last_special_offset..])?;
        let tokens = [&known.tokens[..], &rest].concat();
        for (index, &token) in tokens.iter().enumerate().rev() {
            if self.is_added_token(token)
                && let special = self.decode(&[token])?
                && self.is_special_token(&special)
            {
                if let Some(offset) = text.rfind(&special) {
                    let text = &text[..offset + special.len()];
                    *known = EncodedStart {
                        text,
                        last_special_offset: offset,
                        tokens: tokens[..index].to_vec(),
                    };
                }
                break;
            }
        }
        Ok(tokens)
    }

    /// Appends an assistant's turn. `reply` includes whatever the template closes the turn with.
    fn push_reply(&self, sequence: &mut TokenSequence, reply: &[u32], is_last_reply: bool) {
        let Some(end) = reply.iter().position(|token| self.chat_eos_tokens.contains(token)) else {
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
