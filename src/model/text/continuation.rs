//! Encodes text for measuring its likelihood, token for token as lm-eval does.
//!
//! Unlike in training, a context and its continuation are encoded together and then split, and no
//! EOS token is added.

use anyhow::Result;
use rayon::prelude::*;

use super::prompt::Prompt;
use super::tokenizer::Tokenizer;
use crate::model::pack::TokenSequence;

/// The continuations of one prompt.
pub struct EncodedContinuations {
    /// One sequence for each continuation, whose tokens are the targets.
    pub sequences: Vec<TokenSequence>,
    /// Whether some token holds both the end of the prompt and the start of a continuation.
    pub has_spanning_token: bool,
}

/// Returns whether Python counts `character` as whitespace.
pub fn is_python_whitespace(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

impl Tokenizer {
    /// Encodes each of `continuations` after `prompt`, as lm-eval's `loglikelihood` does.
    /// Whitespace at the end of the prompt is scored as the start of each continuation.
    pub fn encode_continuations(
        &self,
        prompt: &Prompt,
        continuations: &[String],
    ) -> Result<EncodedContinuations> {
        let text = match prompt {
            Prompt::Plain(text) => text,
            Prompt::Chat(chat) => &self.render_chat(chat, true)?,
        };
        if text.is_empty() {
            let sequences = continuations.iter().map(|text| self.encode_without_context(text));
            let sequences = sequences.collect::<Result<_>>()?;
            return Ok(EncodedContinuations { sequences, has_spanning_token: false });
        }
        let trimmed = text.trim_end_matches(is_python_whitespace);
        let context = self.encode_with_one_bos(trimmed)?;
        let wholes: Vec<Vec<u32>> = continuations
            .par_iter()
            .map(|continuation| self.encode_with_one_bos(&format!("{text}{continuation}")))
            .collect::<Result<_>>()?;

        let mut sequences = vec![];
        for (whole, continuation) in wholes.iter().zip(continuations) {
            let targets = match whole.get(context.len()..) {
                Some(targets @ [_, ..]) => targets,
                // The continuation has merged into the prompt's last token, which lm-eval refuses.
                _ => &self
                    .encode_after(&context, &format!("{}{continuation}", &text[trimmed.len()..]))?,
            };
            sequences.push(self.after_context(&context, targets));
        }
        let has_spanning_token = wholes.iter().any(|whole| !whole.starts_with(&context));
        Ok(EncodedContinuations { sequences, has_spanning_token })
    }

    /// Encodes a text whose tokens are all targets, as lm-eval's `loglikelihood_rolling` does.
    /// That includes any BOS token which the tokenizer adds.
    pub fn encode_document(&self, text: &str) -> Result<TokenSequence> {
        Ok(self.after_context(&[], &self.encode_with_one_bos(text)?))
    }

    fn encode_without_context(&self, text: &str) -> Result<TokenSequence> {
        let tokens = self.encode_fragment(text)?;
        Ok(self.after_context(&[], tokens.strip_prefix(&[self.prefix_token]).unwrap_or(&tokens)))
    }

    /// Encodes the start of a sequence, and adds no BOS token if `text` already begins with one.
    fn encode_with_one_bos(&self, text: &str) -> Result<Vec<u32>> {
        if text.starts_with(&self.decode(&[self.prefix_token])?) {
            self.encode_fragment(text)
        } else {
            self.encode_start(text)
        }
    }

    /// Puts `targets` after `context`, or after the prefix token if that is empty.
    fn after_context(&self, context: &[u32], targets: &[u32]) -> TokenSequence {
        let prefix = [self.prefix_token];
        let mut sequence = TokenSequence::default();
        sequence.push(if context.is_empty() { &prefix } else { context }, false);
        sequence.push(targets, true);
        sequence
    }
}
